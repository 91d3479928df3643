export { applyLayer, type LayerJob } from './apply-layer';
export type { ReadDisk } from './ext4/scratch-disk';
export { probeTools } from './probe';
