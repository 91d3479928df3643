export { Blockd, type BlockdOptions } from './blockd';
export { flattenLayers, importLayer, probeFrontEnds } from './commands';
export { BlockdError, type BlockdErrorCode } from './errors';
export { layerFiles, sidecarPath } from './layer-files';
export type {
  BlockExport,
  ByteRange,
  CaptureTarget,
  ExportStats,
  FrontEnd,
  LayerInfo,
} from './types';
