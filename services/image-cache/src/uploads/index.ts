export { serveUploads } from './route';
export { DEFAULT_UPLOADS_MIB, Uploads } from './uploads';
