import * as z from 'zod';
import { absolutePath, count, reference, text } from '../fields';
import { reads } from './operation';

export const MAX_CHANGES = 200_000;
/** Of a patch, and of the files that it is made from. */
export const MAX_PATCH_BYTES = 32 * 2 ** 20;

const side = z.object({
  type: z.enum(['file', 'directory', 'symlink', 'other']),
  /** Permission bits. */
  mode: count,
  uid: count,
  gid: count,
  sizeBytes: count,
});

export const fileChange = z.object({
  path: z.string(),
  change: z.enum(['added', 'removed', 'modified']),
  before: side.nullable(),
  after: side.nullable(),
});
export type FileChange = z.infer<typeof fileChange>;

const comparison = z.strictObject({
  id: reference,
  from: count,
  to: count,
  /** A folder or a file. A patch's paths start from that folder. */
  path: absolutePath.default('/'),
  /** Patterns as in `.dockerignore`, from that folder. */
  exclude: z
    .array(text(1024).regex(/^[^\r\n]+$/, 'must be one line'))
    .max(64)
    .optional(),
  /** The `next` of the page before. */
  after: z
    .string()
    .regex(/^\d{1,15}$/, 'must be the "next" of a page')
    .optional(),
});
const next = z.string().nullable();

export const diffApi = {
  /** The files that differ between two steps, in order of path. */
  'history.diff': reads('gateway', comparison, z.object({ changes: z.array(fileChange), next })),
  /** The same, as a patch for `git apply`. Join the pages' `text`. */
  'history.patch': reads('gateway', comparison, z.object({ text: z.string(), next })),
};
