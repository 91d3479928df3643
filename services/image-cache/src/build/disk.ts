import type { BlobRef, Image } from '@offshoot/contracts';

/** A stage's files, between two steps. */
export interface Disk {
  layers: BlobRef[];
  /** The size of the filesystem in the layers, which a guest grows to `sizeBytes` as it boots. */
  filesystemBytes: number;
  sizeBytes: number;
}

/** An image that says nothing. A step's user, folder and variables come with the step. */
export const BLANK_IMAGE: Omit<Image, 'layers' | 'diskBytes'> = {
  defaults: { env: {} },
  warmUp: [],
  start: null,
  ready: null,
  config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
};

/** The disk after a step. Its first layer holds the grown filesystem. */
export function withLayers(disk: Disk, added: BlobRef[]): Disk {
  if (added.length === 0) return disk;
  return { ...disk, layers: [...disk.layers, ...added], filesystemBytes: disk.sizeBytes };
}

/** All of a disk that can affect a step. */
export const identityOf = ({ layers, sizeBytes }: Disk) => [
  layers.map(({ digest }) => digest),
  sizeBytes,
];
