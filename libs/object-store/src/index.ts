export type { ObjectStore } from './object-store';
export { openObjectStore } from './open';
