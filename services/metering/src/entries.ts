import { rateCard, run } from '@offshoot/contracts';
import * as z from 'zod';

// The ledger's stored formats. It holds facts alone: every cost is worked out from them.

/** One run of one sandbox, under `<project>.<sandbox>.<run number>`. */
export const runEntry = z.object({
  version: z.literal(1),
  sandboxId: z.string(),
  template: z.string(),
  nodeId: z.string(),
  vcpus: z.number(),
  memoryMib: z.number(),
  labels: z.record(z.string(), z.string()),
  groupId: z.string().optional(),
  run,
});
export type RunEntry = z.infer<typeof runEntry>;

/** No sandbox has this id. */
export const STORAGE = '_storage';

/** What a project stores from `atMs` until its next such entry, under `<project>._storage.<atMs>`. */
export const storageEntry = z.object({ version: z.literal(1), atMs: z.int(), bytes: z.int() });
export type StorageEntry = z.infer<typeof storageEntry>;

export type Entry = { project: string } & ({ run: RunEntry } | { storage: StorageEntry });

export function parseEntry(key: string, json: unknown): Entry {
  const [project = '', sandboxId] = key.split('.');
  return sandboxId === STORAGE
    ? { project, storage: storageEntry.parse(json) }
    : { project, run: runEntry.parse(json) };
}

/** What is kept under one key each, for the whole cluster. */
export const documents = {
  /** Every rate card that has been in force, oldest first. */
  rates: z.object({
    version: z.literal(1),
    cards: z.array(rateCard.extend({ operationId: z.string().nullable() })).min(1),
  }),
  /** Each span for which the scheduler has had one set of records, and was heard. */
  eras: z.object({
    version: z.literal(1),
    eras: z.array(z.object({ beganMs: z.int(), heardMs: z.int() })),
  }),
  /** The last storage entry of each project that stores anything. */
  levels: z.object({ version: z.literal(1), bytes: z.array(z.tuple([z.string(), z.int()])) }),
};
export type Documents = { [Name in keyof typeof documents]: z.infer<(typeof documents)[Name]> };
