/** What a node holds. */
export interface NodeInventory {
  id: string;
  /** The names of all but VMMs and their wrappers. */
  daemons: string[];
  /** The sandbox of each VMM, or null for one in the pool. */
  vmms: (string | null)[];
  jails: string[];
  cgroups: string[];
  mounts: string[];
  /** Under its folder, but for the cache and the jails. */
  files: string[];
}

/** What a cluster holds once all its sandboxes and named snapshots are deleted. */
export interface Inventory {
  nodes: NodeInventory[];
  records: string[];
  templates: string[];
  /** Each key that never expires, with all that it holds as text. */
  redis: Record<string, string>;
  /** The bucket's keys, with the text of those that are records. */
  objects: Record<string, string>;
  openUploads: string[];
}

const DAEMONS = ['blockd', 'node', 'offshoot-warden'];
/** Two sizes of guest have a pool. */
const POOLS = 2;
/** The folders in which nothing may stay. */
const TRANSIENT = /^(layers|snapshots|staged|uploads)\//;

function ofNode(node: NodeInventory, poolSize: number, isNamed: (text: string) => boolean) {
  const { daemons, vmms, jails, cgroups, mounts, files } = node;
  return [
    ...daemons
      .filter((name, index) => !DAEMONS.includes(name) || daemons.indexOf(name) < index)
      .map((name) => `the process ${name}`),
    ...vmms.flatMap((sandboxId) => (sandboxId === null ? [] : [`the VMM of ${sandboxId}`])),
    ...(vmms.length > POOLS * poolSize ? [`${vmms.length} VMMs`] : []),
    ...(jails.length > vmms.length ? [`${jails.length} jails for ${vmms.length} VMMs`] : []),
    ...cgroups.filter((dir) => !jails.some((jail) => dir.endsWith(`/${jail}`))),
    // blockd has one.
    ...mounts.slice(1).map((point) => `the mount ${point}`),
    ...files.filter((path) => TRANSIENT.test(path) || isNamed(path)),
  ].map((leak) => `${node.id}: ${leak}`);
}

/** `ids` are those of all the sandboxes that there were. */
export function leaksIn(inventory: Inventory, poolSize: number, ids: string[]): string[] {
  const isNamed = (text: string) => ids.some((id) => text.includes(id));
  const objects = Object.entries(inventory.objects);
  // Boot snapshots stay, and they name their image's blobs too.
  const boots = objects.flatMap(([key, text]) => (key.startsWith('boots/') ? [text] : [])).join();
  const isNeeded = (key: string) =>
    key.startsWith('boots/') || (key.startsWith('blobs/') && boots.includes(key.slice(-64)));
  return [
    ...inventory.nodes.flatMap((node) => ofNode(node, poolSize, isNamed)),
    ...inventory.records.map((id) => `the sandbox ${id}`),
    ...inventory.templates.map((name) => `the named snapshot ${name}`),
    ...Object.entries(inventory.redis)
      .filter(([key, text]) => isNamed(key) || isNamed(text))
      .map(([key]) => `Redis: ${key}`),
    ...objects.filter(([key]) => !isNeeded(key)).map(([key]) => `the bucket: ${key}`),
    ...inventory.openUploads.map((key) => `the bucket: an upload of ${key}`),
  ];
}
