import { hash } from 'node:crypto';
import {
  layersOf,
  OffshootError,
  portableSnapshot,
  sandbox,
  snapshotManifest,
  storedStep,
  type SnapshotManifest,
} from '@offshoot/contracts';
import * as z from 'zod';
import { imageKey, namedImage, type NamedImage } from './images';

export const snapshotKey = (id: string) => `snapshots/${id}.json`;
export const oldEntryKey = (id: string) => `catalogue/${id}.json`;
/** An empty object. It says that a user deleted a snapshot which its node may still have. */
export const deletionKey = (nodeId: string, id: string) => `deleted/v1.${nodeId}.${id}`;

export function parseDeletionKey(key: string): { nodeId: string; id: string } | undefined {
  const [, nodeId, id] = /^deleted\/v1\.([a-z0-9-]+)\.([a-z0-9-]+)$/.exec(key) ?? [];
  return nodeId && id ? { nodeId, id } : undefined;
}

export const digestsOf = (manifest: SnapshotManifest): string[] => [
  ...new Set(layersOf(manifest).flatMap(({ digest }) => digest ?? [])),
];

const storedSnapshot = z.object({
  snapshot: portableSnapshot,
  /** For a pause or a checkpoint, unless the scheduler had no record. */
  sandbox: sandbox.nullable(),
  step: storedStep.optional(),
});
export type StoredSnapshot = z.infer<typeof storedSnapshot>;

/** A stored format. The checksum is of `content` as compact JSON. */
const envelope = z.object({ version: z.literal(1), sha256: z.string(), content: z.unknown() });

const checksum = (content: unknown) => hash('sha256', JSON.stringify(content));

export const encodeChecked = (content: object): Buffer =>
  Buffer.from(JSON.stringify({ version: 1, sha256: checksum(content), content }));

/** Fails with `corrupt`. */
export function decodeChecked<Content>(
  schema: z.ZodType<Content>,
  key: string,
  body: Buffer,
): Content {
  const checked = envelope
    .refine(({ sha256, content }) => sha256 === checksum(content ?? null), 'wrong checksum')
    .transform(({ content }) => content)
    .pipe(schema);
  return decode(checked, key, body);
}

export const encodeSnapshot = (content: StoredSnapshot): Buffer => encodeChecked(content);

/** Fails with `corrupt`. */
export function decodeSnapshot(key: string, body: Buffer): StoredSnapshot {
  const isHere = ({ snapshot }: StoredSnapshot) => snapshotKey(snapshot.manifest.id) === key;
  return decodeChecked(storedSnapshot.refine(isHere, 'of another snapshot'), key, body);
}

/** The checksum is of the other fields, as compact JSON. */
export const encodeImage = (entry: NamedImage): Buffer =>
  Buffer.from(JSON.stringify({ ...entry, sha256: checksum(entry) }));

/** Fails with `corrupt`. The first release wrote no checksum. */
export function decodeImage(key: string, body: Buffer): NamedImage {
  const isIntact = ({ sha256, ...entry }: Record<string, unknown>) =>
    sha256 === undefined || sha256 === checksum(entry);
  const checked = z
    .record(z.string(), z.unknown())
    .refine(isIntact, 'wrong checksum')
    .transform((fields): unknown => fields)
    .pipe(namedImage)
    .refine(({ project, name }) => imageKey(project, name) === key, 'of another name');
  return decode(checked, key, body);
}

/** A stored format that is read but no longer written: a snapshot that only its node has. */
export const oldEntry = z.object({
  version: z.literal(1),
  manifest: snapshotManifest,
  discarded: z.boolean(),
});

/** Fails with `corrupt`. */
export function decode<Schema extends z.ZodType>(
  schema: Schema,
  key: string,
  body: Buffer,
): z.output<Schema> {
  try {
    return schema.parse(JSON.parse(body.toString()));
  } catch (cause) {
    const message = `the object ${key} is damaged, or of a newer format`;
    throw new OffshootError('corrupt', message, { cause });
  }
}
