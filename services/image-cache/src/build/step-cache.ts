import { createHash } from 'node:crypto';
import { blobRef, type BlobRef } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import { z } from 'zod';
import { identityOf, type Disk } from './disk';

/** Changes with the record, and whenever the same step would give other files. */
const VERSION = 1;

/** A stored format: the layers that a step added to its parent. */
const record = z.object({ version: z.literal(VERSION), layers: z.array(blobRef) });

/** Sorts keys, so that the order in which variables were set does not matter. */
const sorted = (_key: string, value: unknown) =>
  typeof value === 'object' && value !== null && !Array.isArray(value)
    ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
    : value;

/** Names the record of doing `step` to `parent`. Projects share none. */
export function stepKey(project: string, parent: Disk, step: object): string {
  const hash = createHash('sha256').update(JSON.stringify([identityOf(parent), step], sorted));
  return `build-steps/v${VERSION}/${project}/${hash.digest('hex')}.json`;
}

/** What earlier builds' steps made, in the object store. */
export class StepCache {
  constructor(
    private readonly store: Pick<ObjectStore, 'get' | 'put'>,
    private readonly log: Logger,
  ) {}

  async get(key: string): Promise<BlobRef[] | null> {
    const bytes = await this.store.get(key);
    try {
      return bytes && record.parse(JSON.parse(bytes.toString())).layers;
    } catch (err) {
      this.log.warn({ err, key }, "a step's record is damaged, so the step runs again");
      return null;
    }
  }

  /** The layers must be in the store already. */
  put(key: string, layers: BlobRef[]): Promise<void> {
    const body: z.infer<typeof record> = { version: VERSION, layers };
    return this.store.put(key, Buffer.from(JSON.stringify(body)));
  }
}
