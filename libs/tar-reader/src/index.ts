export { quoteName } from './errors';
export { readTar, TAR_LIMITS } from './read-tar';
export type { EntryType, Extent, Piece, TarEntry, TarOptions, Timestamp } from './types';
