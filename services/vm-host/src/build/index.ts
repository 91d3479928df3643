export { serveBuilds, type BuildParts } from './serve';
