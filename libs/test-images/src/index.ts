export { busybox } from './busybox';
export { dockerArchive, layoutEntries, writeLayout } from './files';
export {
  blobsOf,
  descriptorOf,
  digestOf,
  jsonBlob,
  makeImage,
  makeIndex,
  makeLayer,
  overlaybdLayer,
  type Blob,
  type ImageOptions,
  type Layer,
  type TestImage,
  type TestIndex,
} from './image';
export { REGISTRY_LOGIN, startRegistry, type RegistryRequest, type TestRegistry } from './registry';
export { tarOf, type Entry } from './tar';
export { makeCertificate } from './certificate';
export { makeOverlaybdLayers, OVERLAYBD_DISK_MIB } from './overlaybd';
