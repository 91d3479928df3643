export { commandRunBy, commandSurface } from './help/surface';
