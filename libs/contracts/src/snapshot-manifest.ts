import * as z from 'zod';
import type { BlobRef } from './blob';
import { count, digest, shape, timestamp, token } from './fields';

export const vmmIdentity = z.object({
  name: z.enum(['firecracker', 'qemu']),
  version: z.string(),
  accelerator: z.enum(['kvm', 'tcg']),
  cpuFeatures: z.string(),
});
export type VmmIdentity = z.infer<typeof vmmIdentity>;

export const layerRef = z.object({
  id: token,
  fileBytes: count,
  /** With it, the layer is a blob that is read on demand. Otherwise it is a file on the node. */
  digest: digest.optional(),
  /** A blob that a sandbox wrote. Unlike those of images and boots, it may be compacted. */
  own: z.literal(true).optional(),
});
export type LayerRef = z.infer<typeof layerRef>;

/** A volume as one guest has it. */
export const mountedVolume = z.object({
  id: token,
  name: z.string(),
  path: z.string(),
  mode: z.enum(['write', 'read', 'copy']),
  /** Of the volume, when it was mounted. */
  generation: count,
  sizeBytes: count,
  layers: z.array(layerRef),
  /** The layers may lack what the guest still had in its memory. */
  unsynced: z.literal(true).optional(),
});
export type MountedVolume = z.infer<typeof mountedVolume>;

/** What a command gets unless it says otherwise. */
export const commandDefaults = z.object({
  user: z.string().optional(),
  cwd: z.string().optional(),
  env: z.record(z.string(), z.string()),
});
export type CommandDefaults = z.infer<typeof commandDefaults>;

const ofSandbox = { project: token, sandboxId: token, epoch: count };

/** Why a snapshot was made, which decides how long it lives. */
export const snapshotOrigin = z.discriminatedUnion('kind', [
  /** An image just after boot. `key` covers all that went into it. */
  z.object({ kind: z.literal('boot'), key: z.string() }),
  z.object({ kind: z.literal('pause'), ...ofSandbox }),
  /** Like a pause, but the guest went on. */
  z.object({ kind: z.literal('checkpoint'), ...ofSandbox }),
  z.object({ kind: z.literal('named'), ...ofSandbox, name: z.string() }),
  /** Never stored: it lasts while the children start. */
  z.object({ kind: z.literal('fork'), ...ofSandbox }),
]);
export type SnapshotOrigin = z.infer<typeof snapshotOrigin>;

/** A stored format. It lists every layer, so a snapshot depends on no other snapshot. */
export const snapshotManifest = z.object({
  version: z.literal(1),
  id: token,
  origin: snapshotOrigin,
  /** The snapshot that this one's guest was last restored from, which may be gone. */
  parentId: token.nullable(),
  /** The key of the boot snapshot that it descends from, whose startup pack serves it too. */
  bootKey: z.string().optional(),
  nodeId: token,
  createdAt: timestamp,
  shape,
  diskBytes: count,
  /** Lowest first. */
  disk: z.array(layerRef),
  memory: z.array(layerRef),
  /** In the order of their drives. */
  volumes: z.array(mountedVolume).optional(),
  /** It has no memory and no device state, so its guest boots. */
  diskOnly: z.literal(true).optional(),
  /** Its device state may hold limits on its drives. */
  throttled: z.literal(true).optional(),
  deviceStateSha256: z.string(),
  defaults: commandDefaults,
  vmm: vmmIdentity,
  kernel: z.string(),
  agentProtocol: count,
});
export type SnapshotManifest = z.infer<typeof snapshotManifest>;

export const layersOf = ({
  disk,
  memory,
  volumes = [],
}: Pick<SnapshotManifest, 'disk' | 'memory' | 'volumes'>) => [
  ...disk,
  ...memory,
  ...volumes.flatMap(({ layers }) => layers),
];

/** A manifest without its layers. */
export const snapshotSummary = snapshotManifest.pick({
  id: true,
  origin: true,
  nodeId: true,
  createdAt: true,
  diskOnly: true,
  vmm: true,
});
export type SnapshotSummary = z.infer<typeof snapshotSummary>;

/** What nodes list to say that they have lately run guests of an image or of its descendants. */
export const warmKeyOf = (digest: string): string => digest.slice(-12);

const series = (version: string) => version.replace(/^v/, '').split('.').slice(0, 2).join('.');

/** Why `host` cannot restore what `saved` captured, or null if it can. */
export function incompatibility(saved: VmmIdentity, host: VmmIdentity): string | null {
  const label = (vmm: VmmIdentity) => `${vmm.name} ${series(vmm.version)} on ${vmm.accelerator}`;
  if (label(saved) !== label(host)) {
    return `it was captured by ${label(saved)}, and the node runs ${label(host)}`;
  }
  const offered = new Set(host.cpuFeatures.split(' '));
  const missing = saved.cpuFeatures.split(' ').filter((feature) => !offered.has(feature));
  return missing.length > 0 ? `the node's CPU lacks ${missing.join(', ')}` : null;
}

/** The layer that a blob holds. It has no file on a node: blockd reads it through the cache. */
export const layerOf = ({ digest, sizeBytes }: BlobRef): LayerRef => ({
  id: digest.slice(-40),
  fileBytes: sizeBytes,
  digest,
});
