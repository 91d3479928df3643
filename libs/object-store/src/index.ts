export type { ObjectInfo, ObjectStore, Source } from './object-store';
export { checkObjectStore, openObjectStore } from './open';
export { Records } from './records';
export { storeSettings, type StoreSettings } from './settings';
