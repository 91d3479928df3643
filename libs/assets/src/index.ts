export { contentKey, ensureArtifact, fileDigest, recipeKey } from './artifact';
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
  isPackage,
  PACKAGE_STAMP,
  setupCommand,
  homeDir,
  layersDirIn,
  releaseBinary,
  type Environment,
} from './folders';
export { imageManifestSchema, readImageDir, type ImageManifest } from './image-dir';
export { readJsonFile } from './json-file';
export { archiveAccess, DEBIAN_SUITE } from './mmdebstrap';
export { shellWord } from './shell-word';
export { run, succeeds } from './run';
export { findProgram, testProgramDir } from './test-programs';
