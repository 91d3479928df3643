import * as z from 'zod';
import { count, durationMs, guestPath, guestUser, reference, text, timestamp } from '../fields';
import { changes, reads } from './operation';

export const MAX_ARTIFACT_BYTES = 16 * 2 ** 30;
export const DEFAULT_LINK_MS = 3600_000;

export const artifact = z.object({
  id: z.string(),
  /** The name of its download. */
  name: z.string(),
  /** A folder is exported as a tar of its contents. */
  kind: z.enum(['file', 'folder']),
  sizeBytes: count,
  /** In hexadecimal. */
  sha256: z.string(),
  sandboxId: z.string(),
  path: z.string(),
  createdAt: timestamp,
});
export type Artifact = z.infer<typeof artifact>;

/** Anybody who has `url` can download it, until `expiresAt` or the end of the key that asked. */
const linked = artifact.extend({ url: z.string(), expiresAt: timestamp });
const expiresInMs = durationMs.default(DEFAULT_LINK_MS);

export const artifactApi = {
  /** `id` is the sandbox's. */
  'artifact.create': changes(
    'gateway',
    z.strictObject({
      id: reference,
      path: guestPath,
      user: guestUser.optional(),
      name: text(255)
        .regex(/^[^/\p{Cc}]+$/u, "must be a file's name")
        .optional(),
      expiresInMs,
    }),
    linked,
  ),
  'artifact.link': reads('gateway', z.strictObject({ id: reference, expiresInMs }), linked),
  /** Oldest first. */
  'artifact.list': reads(
    'snapshot-store',
    z.strictObject({ limit: z.int().min(1).max(100).default(100), after: reference.optional() }),
    z.object({ artifacts: z.array(artifact), next: z.string().nullable() }),
  ),
  'artifact.delete': changes('snapshot-store', z.strictObject({ id: reference }), artifact),
};
