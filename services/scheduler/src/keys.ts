/** The scheduler's keys in Redis. Their names and types are part of its stored format. */
export const keys = {
  /**
   * Hash. `version` is that of the indexes. `tickMs` and `listeningMs` say when a replica last could
   * hear nodes, and since when one always could. `beganMs`, `rebuilt` and `fenced` follow a rebuild.
   */
  cluster: 'scheduler:cluster',
  /** Exists while the replica shows signs of life. */
  replica: (id: string) => `scheduler:replica:${id}`,
  /** Hash: `sequence`, `record` as JSON, and the turn's `holder`. A deleted sandbox's expires. */
  sandbox: (id: string) => `scheduler:sandbox:${id}`,
  /** Sorted set of `<createdAt> <id>`, in text order. */
  project: (project: string) => `scheduler:project:${project}`,
  /** Hash: a field for each of the project's sandboxes that has a guest, and their `+vcpus` and `+memoryMib`. */
  use: (project: string) => `scheduler:use:${project}`,
  /** Sets of the sandboxes that `write` and `read` a volume. `deleting` exists during its deletion. */
  mounts: (project: string, name: string, how: string) =>
    `scheduler:mounts:${project}:${how}:${name}`,
  /** Hash. A step has the fields `<number>`, `parent <number>`, `key of <number>` and `key <key>`. */
  steps: (id: string) => `scheduler:steps:${id}`,
  /** Sorted set of the snapshots that its history keeps, by their steps' numbers. */
  keptSteps: (id: string) => `scheduler:kept-steps:${id}`,
  /** List of a sandbox's latest metrics. */
  samples: (id: string) => `scheduler:samples:${id}`,
  /** Set of the sandboxes that have a guest on the node, or are getting one. */
  guests: (nodeId: string) => `scheduler:guests:${nodeId}`,
  /** Set of those that are getting one. */
  starting: (nodeId: string) => `scheduler:starting:${nodeId}`,
  /** Set of the paused and lost sandboxes whose state changes if the node dies or returns. */
  tied: (nodeId: string) => `scheduler:tied:${nodeId}`,
  /** Sorted set of `sandbox`, `fork`, `group` or `node`, and an id, by when each needs attention. */
  agenda: 'scheduler:agenda',
  /** Hash of the forks that have neither completed nor been undone, by operation id. */
  forks: 'scheduler:forks',
  /** Hash of the sandbox's snapshots that open forks read, by operation id. */
  pins: (id: string) => `scheduler:pins:${id}`,
  /** Sorted set of the starts that wait for room, by arrival. */
  queue: 'scheduler:queue',
  /** A group's record, as JSON. A deleted group's expires. */
  group: (id: string) => `scheduler:group:${id}`,
  /** Sorted set of `<createdAt> <id>`, in text order. */
  groupsOf: (project: string) => `scheduler:groups:${project}`,
  /** Sorted set of `<holder> <project> <count>`: the groups that wait or are starting, by arrival. */
  groupLine: 'scheduler:group-line',
  /** List of events that JetStream does not have yet, oldest first. */
  outbox: 'scheduler:outbox',
  /** Set of the nodes' ids. */
  nodeIds: 'scheduler:node-ids',
  /** Hash: a node's last heartbeat, its lease, and its cordon. */
  node: (id: string) => `scheduler:node:${id}`,
  /** Set of the nodes that have an image in their cache. */
  warm: (warmKey: string) => `scheduler:warm:${warmKey}`,
  locks: 'scheduler:lock:',
};

/** What version 1 of the indexes had, and an upgrade removes. */
export const formerKeys = {
  nodes: 'scheduler:nodes',
  onNode: (nodeId: string) => `scheduler:on-node:${nodeId}`,
  others: ['scheduler:deadlines', 'scheduler:unsettled'],
};
