export type { Caller } from './patience';
export { Registries, type RegistriesOptions } from './registries';
export type { RemoteBlob, Repository } from './repository';
