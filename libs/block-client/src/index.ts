export { blobPath, CHUNK_BYTES, type BlobSupplier } from './blobs';
export { Blockd, type BlockdOptions } from './blockd';
export {
  compressLayer,
  DISK_BLOCK_BYTES,
  MEMORY_BLOCK_BYTES,
  flattenLayers,
  importLayer,
  probeFrontEnds,
} from './commands';
export { BlockdError, type BlockdErrorCode } from './errors';
export { layerFiles, sidecarPath } from './layer-files';
export type {
  BlobRange,
  BlobRef,
  BlockExport,
  ByteRange,
  CaptureTarget,
  ExportStats,
  FrontEnd,
  LayerInfo,
} from './types';
