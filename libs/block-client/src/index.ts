export { blobPath, CHUNK_BYTES, type BlobSupplier } from './blobs';
export { Blockd, type BlockdOptions, type LingeringOptions } from './blockd';
export {
  clearNode,
  compressLayer,
  DISK_BLOCK_BYTES,
  MEMORY_BLOCK_BYTES,
  evict,
  flattenLayers,
  importLayer,
  probeFrontEnds,
} from './commands';
export { BlockdError, type BlockdErrorCode } from './errors';
export { keepsExactHoles } from './holes';
export { layerFiles, sidecarPath } from './layer-files';
export { connectAt } from './socket';
export type {
  BlobRange,
  BlobRef,
  BlockExport,
  ByteRange,
  CaptureTarget,
  ExportStats,
  FrontEnd,
  LayerInfo,
  ListedExport,
} from './types';
