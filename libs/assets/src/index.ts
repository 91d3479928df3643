export {
  assetsManifestPath,
  firecrackerOverride,
  loadAssets,
  SetupNeededError,
  type Assets,
  type BlobFile,
  type AssetsManifest,
} from './assets';
export { firecrackerVersion, locateFirecracker, type FirecrackerInstall } from './firecracker';
export {
  blockdBinary,
  cacheDir,
  checkoutRoot,
  homeDir,
  releaseBinary,
  type Environment,
} from './folders';
export { imageManifestSchema, readImageDir, type ImageManifest } from './image-dir';
