import {
  bootableOf,
  mibOf,
  type Image,
  type Sizes,
  type SnapshotManifest,
  type Template,
} from '@offshoot/contracts';

/** An image that has a name. A built-in one has neither a source nor a time. */
export interface ListedImage {
  id: string;
  name: string;
  source: string | null;
  createdAt: string | null;
  image: Image;
  sizes: Sizes;
  /** Only a built-in recipe has this. While it is false, the image has no layers. */
  assembled?: boolean;
}

export type ListedSnapshot = SnapshotManifest & { stored: boolean };
export type Listed = ListedImage | ListedSnapshot;

const sum = (numbers: number[]) => numbers.reduce((total, each) => total + each, 0);

export function nameOf(listed: Listed): string {
  if ('image' in listed) return listed.name;
  return listed.origin.kind === 'named' ? listed.origin.name : listed.id;
}

/** A template as the API shows it. */
export function describe(listed: Listed): Template {
  const common = { id: listed.id, name: nameOf(listed), createdAt: listed.createdAt };
  if ('image' in listed) {
    const { image, sizes, source, assembled } = listed;
    return {
      ...common,
      kind: 'image',
      vcpus: sizes.vcpus ?? null,
      memoryMib: sizes.memoryMib ?? null,
      diskMib: mibOf(bootableOf(image, sizes).diskBytes),
      source,
      sizeBytes: sum(image.layers.map(({ sizeBytes }) => sizeBytes)),
      labels: image.config.labels,
      ports: image.config.ports,
      sandboxId: null,
      nodeId: null,
      durability: null,
      ...(assembled !== undefined && { assembled }),
    };
  }
  const { origin, shape, nodeId, diskBytes, disk, memory } = listed;
  return {
    ...common,
    kind: 'snapshot',
    ...shape,
    diskMib: mibOf(diskBytes),
    source: null,
    sizeBytes: sum([...disk, ...memory].map(({ fileBytes }) => fileBytes)),
    labels: {},
    ports: [],
    sandboxId: origin.kind === 'named' ? origin.sandboxId : null,
    nodeId,
    durability: listed.stored ? 'store' : 'node',
  };
}
