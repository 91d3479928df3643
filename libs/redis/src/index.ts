export { openRedis, viaRedis, type Redis } from './redis';
