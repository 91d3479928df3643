export { collect, digestOf, limited, peek, verified, wrongSize, type Bytes } from './content';
export { compressionOf, decompress, MAGIC_BYTES } from './decompress';
export { dockerAuth, entryFor } from './docker-config';
export {
  MAX_CONFIG_BYTES,
  MAX_MANIFEST_BYTES,
  MEDIA_TYPES,
  parseManifest,
  type Descriptor,
  type ImageConfig,
} from './documents';
export {
  archiveFiles,
  openScratchFile,
  readSpan,
  readWholeFile,
  type ArchiveOptions,
} from './image-files';
export { parseJson, printable } from './json';
export { readStoredImage } from './layouts';
export { isLocalSource, readLocalImage, type LocalImage } from './local-image';
export { DOCKER_HUB, parseReference, registryName, type Reference } from './reference';
export { resolveImage, type Documents, type Layer, type ResolvedImage } from './resolve';
export { requireRoom, whileRoom } from './room';
