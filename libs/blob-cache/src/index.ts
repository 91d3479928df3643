export { BlobCache, type BlobCacheOptions, type CacheStats } from './blob-cache';
export { BlobClient } from './blob-client';
export { CHUNK_BYTES, describeFile, type Origin } from './chunks';
