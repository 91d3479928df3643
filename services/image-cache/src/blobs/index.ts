export { Blobs, type BlobsOptions } from './blobs';
export { sharedSuspects } from './suspects';
