export { packContext, type PackedContext } from './pack-context';
