import * as z from 'zod';
import {
  count,
  encodedIn,
  encoding,
  guestPath,
  guestUser,
  MAX_CHUNK_BYTES,
  nothing,
  reference,
  text,
  waitMs,
} from '../fields';
import { changes, reads } from './operation';

const fileType = z.enum(['file', 'directory', 'symlink', 'other']);

export const fileEntry = z.object({
  name: z.string(),
  path: z.string(),
  type: fileType,
  sizeBytes: z.number(),
  /** Permission bits. */
  mode: count,
  uid: count,
  gid: count,
  owner: z.string(),
  group: z.string(),
  modifiedMs: z.number(),
  symlinkTarget: z.string().nullable(),
  /** Where a link leads in the end, if it leads anywhere. */
  resolved: z.object({ path: z.string(), type: fileType }).optional(),
  /** Its `user.*` extended attributes, if it has any, and they hold at most 16 KiB. */
  attributes: z.record(z.string(), z.string()).optional(),
});
export type FileEntry = z.infer<typeof fileEntry>;

/** `user` resolves `~` and relative paths, and owns what is created. */
const asUser = { id: reference, user: guestUser.optional() };
const file = { ...asUser, path: guestPath };
const mode = count.max(0o7777).optional();
const ownerId = count.max(0xffff_fffe).optional();
const watch = { id: reference, watchId: reference };

export const fileApi = {
  'file.read': reads(
    'vm-host',
    z.strictObject({
      ...file,
      offset: count.default(0),
      maxBytes: count.min(1).max(MAX_CHUNK_BYTES).default(MAX_CHUNK_BYTES),
    }),
    z.object({ /** Base64. */ data: z.string(), next: count, eof: z.boolean(), sizeBytes: count }),
  ),
  'file.write': changes(
    'vm-host',
    z
      .strictObject({
        ...file,
        data: z.string(),
        encoding: encoding.default('utf8'),
        /** With neither `offset` nor `append`, the file is replaced. */
        offset: count.optional(),
        append: z.boolean().default(false),
        mode,
      })
      .superRefine(encodedIn('data', 'encoding'))
      .refine((r) => !r.append || r.offset === undefined, 'give "offset" or "append", not both'),
    fileEntry,
  ),
  'file.stat': reads(
    'vm-host',
    /** An empty path is the folder in which commands start. */
    z.strictObject({ ...asUser, path: text(4096), follow: z.boolean().default(false) }),
    fileEntry,
  ),
  'file.list': reads(
    'vm-host',
    z.strictObject({
      ...file,
      depth: z.int().min(1).max(256).default(1),
      limit: z.int().min(1).max(1000).default(1000),
      after: z.string().max(16_384).optional(),
    }),
    z.object({ entries: z.array(fileEntry), next: z.string().nullable() }),
  ),
  'file.mkdir': changes(
    'vm-host',
    z.strictObject({ ...file, mode }),
    fileEntry.extend({ created: z.boolean() }),
  ),
  /** Follows links. */
  'file.change': changes(
    'vm-host',
    z.strictObject({
      ...file,
      mode,
      uid: ownerId,
      gid: ownerId,
      /** Null removes one. Those that it does not name stay. */
      attributes: z
        .record(text(255).regex(/^user\../, 'must start with "user."'), text(16_384).nullable())
        .optional(),
    }),
    fileEntry,
  ),
  'file.symlink': changes('vm-host', z.strictObject({ ...file, target: guestPath }), fileEntry),
  'file.move': changes(
    'vm-host',
    z.strictObject({ ...asUser, from: guestPath, to: guestPath }),
    fileEntry,
  ),
  'file.remove': changes(
    'vm-host',
    z.strictObject({ ...file, recursive: z.boolean().default(false) }),
    nothing,
  ),
  'watch.start': changes(
    'vm-host',
    z.strictObject({ ...file, recursive: z.boolean().default(false) }),
    z.object({ watchId: z.string() }),
  ),
  'watch.read': reads(
    'vm-host',
    z.strictObject({ ...watch, offset: count.default(0), waitMs }),
    z.object({
      events: z.array(
        z.object({
          type: z.enum(['create', 'write', 'remove', 'rename', 'chmod']),
          path: z.string(),
        }),
      ),
      next: count,
      /** Events came faster than they were read, and some are missing. */
      dropped: z.boolean(),
    }),
  ),
  'watch.stop': changes('vm-host', z.strictObject(watch), nothing),
};
