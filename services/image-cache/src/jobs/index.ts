export { Cluster } from './cluster';
export { Jobs } from './jobs';
export { stopping } from './live-job';
export { TemplateWork } from './template-work';
