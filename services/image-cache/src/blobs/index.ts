export { Blobs, type BlobsOptions } from './blobs';
