export { BlobCache, type BlobCacheOptions, type CacheStats } from './blob-cache';
export { BlobClient } from './blob-client';
export { BLOB_ROUTE, blobOf, PEER_SILENCE_MS, sendRange } from './blob-route';
export { checkRange, CHUNK_BYTES, describeFile, type Origin } from './chunks';
