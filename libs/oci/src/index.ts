export { dockerAuth } from './docker-config';
export { isLocalSource, readLocalImage, type LocalImage } from './local-image';
export { parseReference, registryName, type Reference } from './reference';
