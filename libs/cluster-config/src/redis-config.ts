/** A write that Redis has answered survives a crash, and nothing is evicted. The scheduler checks this. */
export const DURABLE_REDIS = [
  'appendonly yes',
  'appendfsync always',
  'save ""',
  'maxmemory-policy noeviction',
];
