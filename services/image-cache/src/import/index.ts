export { Externals } from './externals';
export { Importer, type ImageSource } from './importer';
