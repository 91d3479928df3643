export { Builder, type BuilderParts } from './builder';
