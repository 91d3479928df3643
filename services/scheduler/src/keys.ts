/** The scheduler's keys in Redis. Their names and types are part of its stored format. */
export const keys = {
  /** Hash: `sequence`, and `record` as JSON. A deleted sandbox's expires. */
  sandbox: (id: string) => `scheduler:sandbox:${id}`,
  /** Sorted set of `<createdAt> <id>`, in text order. */
  project: (project: string) => `scheduler:project:${project}`,
  /** Set of the sandboxes that may have a guest on the node: all but paused and deleted ones. */
  onNode: (nodeId: string) => `scheduler:on-node:${nodeId}`,
  /** Sorted set of running sandboxes, by deadline. */
  deadlines: 'scheduler:deadlines',
  /** Set of the sandboxes that are not at rest. */
  unsettled: 'scheduler:unsettled',
  /** Hash of the forks that have neither completed nor been undone, by operation id. */
  forks: 'scheduler:forks',
  /** List of events that JetStream does not have yet, oldest first. */
  outbox: 'scheduler:outbox',
  /** Hash of each node's last recorded heartbeat. */
  nodes: 'scheduler:nodes',
};
