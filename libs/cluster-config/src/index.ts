export { initCluster, type ClusterSummary } from './init';
export { clientInbox, natsAuthorization, nodeUser, SERVICES, type Service } from './permissions';
export type { ClusterOptions } from './record';

export { DURABLE_REDIS } from './redis-config';
