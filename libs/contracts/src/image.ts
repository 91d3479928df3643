import * as z from 'zod';
import { blobRef } from './blob';
import { count, digest } from './fields';
import { commandDefaults } from './snapshot-manifest';

export const DEFAULT_DISK_MIB = 8192;

const argv = z.array(z.string());

/** A root disk that has never booted, and what to do with it before its snapshot. A stored format. */
export const image = z.object({
  /** overlaybd layers, lowest first. */
  layers: z.array(blobRef),
  /** The size of the filesystem in them. A guest with a larger disk grows it at boot. */
  diskBytes: count,
  /** Of the manifest that it was imported from. A built image has none. */
  manifestDigest: digest.optional(),
  defaults: commandDefaults,
  /** Run once before the boot snapshot, so that every sandbox finds these programs in memory. */
  warmUp: z.array(argv),
  /** Left running in the boot snapshot. */
  start: argv.nullable(),
  /** Repeated until it exits with 0. Only then is the snapshot taken. */
  ready: z.object({ argv, timeoutMs: count }).nullable(),
  /** The rest of an OCI image's configuration, which a build inherits. */
  config: z.object({
    entrypoint: argv.nullable(),
    cmd: argv.nullable(),
    shell: argv.nullable(),
    labels: z.record(z.string(), z.string()),
    ports: z.array(z.string()),
    /** Its ONBUILD triggers, which nothing runs. */
    onBuild: z.array(z.string()).default([]),
  }),
});
export type Image = z.infer<typeof image>;

/** What imports the same image again, wherever the tag of its `reference` has moved since. */
export function pinnedReference(reference: string, imported: Image | undefined): string {
  const pin = imported?.manifestDigest;
  return pin ? `${reference.replace(/@.*/, '')}@${pin}` : reference;
}
