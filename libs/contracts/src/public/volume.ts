import * as z from 'zod';
import { count, diskMib, name, reference, text, timestamp } from '../fields';
import { changes, reads } from './operation';

export const MAX_MOUNTS = 4;
export const DEFAULT_VOLUME_MIB = 8192;

/** A `copy` starts as the volume was last saved, and its changes go with its sandbox. */
const mode = z.enum(['write', 'read', 'copy']);

export const mount = z.object({ name: z.string(), path: z.string(), mode });
export type Mount = z.infer<typeof mount>;

const mountPath = text(128)
  .overwrite((path) => path.replace(/(?<=.)\/$/, ''))
  .regex(/^(\/(?!\.\.?(\/|$))[^/]+)+$/, 'must be an absolute path below "/", with no "." or ".."')
  .refine(
    (path) => !/^\/(proc|sys|dev|etc)(\/|$)/.test(path),
    'cannot be in /proc, /sys, /dev or /etc',
  );

export const mountsRequest = z
  .array(z.strictObject({ name, path: mountPath, mode: mode.default('write') }))
  .max(MAX_MOUNTS)
  .superRefine((mounts, context) => {
    const refuse = (message: string) => context.addIssue({ code: 'custom', message });
    for (const [at, { name, path }] of mounts.entries()) {
      const others = mounts.toSpliced(at, 1);
      if (others.some((other) => other.name === name)) return refuse(`${name} is listed twice`);
      const outer = others.find((other) => `${path}/`.startsWith(`${other.path}/`));
      if (outer) return refuse(`${path} lies in the volume at ${outer.path}`);
    }
  });

export const volume = z.object({
  name: z.string(),
  sizeMib: count,
  /** The stored size of its layers. */
  sizeBytes: count,
  createdAt: timestamp,
  /** When its last writer gave it up. */
  savedAt: timestamp.nullable(),
  /** The sandbox that writes to it, and how many read it. */
  writerId: z.string().nullable(),
  readers: count,
});
export type Volume = z.infer<typeof volume>;

const named = z.strictObject({ name: reference });

export const volumeApi = {
  'volume.create': changes(
    'scheduler',
    z
      .strictObject({
        name,
        sizeMib: diskMib.optional(),
        /** Makes it of what a sandbox now has in one of its volumes, such as a fork's copy. */
        from: z.strictObject({ sandboxId: reference, volume: reference }).optional(),
      })
      .refine((r) => !r.from || r.sizeMib === undefined, 'give "sizeMib" or "from", not both'),
    volume,
  ),
  'volume.get': reads('scheduler', named, volume),
  /** In order of name. */
  'volume.list': reads(
    'scheduler',
    z.strictObject({ limit: z.int().min(1).max(1000).default(1000), after: reference.optional() }),
    z.object({ volumes: z.array(volume), next: z.string().nullable() }),
  ),
  'volume.delete': changes('scheduler', named, volume),
};
