export { Network, type NetworkOptions } from './network';
export { networkObstacle } from './probe';
export type { Broker, Credentials, Slot } from './slot';
