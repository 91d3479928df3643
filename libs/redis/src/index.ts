export { openRedis, viaRedis, type Redis } from './redis';
export { Locks } from './locks';
