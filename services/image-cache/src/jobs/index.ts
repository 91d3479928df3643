export { Cluster } from './cluster';
export { Jobs } from './jobs';
export { TemplateWork } from './template-work';
