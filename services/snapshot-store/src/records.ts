import { OffshootError } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import type { z } from 'zod';

const PARALLEL_READS = 32;

/** JSON objects of one schema, in one folder of the object store. */
export class Records<Schema extends z.ZodType> {
  constructor(
    private readonly store: ObjectStore,
    private readonly folder: string,
    private readonly schema: Schema,
    private readonly log: Pick<Logger, 'error'>,
  ) {}

  /** One that cannot be read is logged and left alone, and counts as absent. */
  get(id: string): Promise<z.output<Schema> | null> {
    return this.read(this.keyOf(id));
  }

  async all(): Promise<z.output<Schema>[]> {
    const keys = await this.store.list(this.folder);
    const records = await pLimit(PARALLEL_READS).map(keys, (key) => this.read(key));
    return records.flatMap((record) => (record === null ? [] : [record]));
  }

  async put(id: string, record: z.input<Schema>): Promise<void> {
    try {
      await this.store.put(this.keyOf(id), Buffer.from(JSON.stringify(record)));
    } catch (cause) {
      const full = (cause as NodeJS.ErrnoException).code === 'ENOSPC';
      throw full
        ? new OffshootError('no_space', 'the object store is full', { cause })
        : new OffshootError('unavailable', 'the object store refused a write', { cause });
    }
  }

  delete(id: string): Promise<void> {
    return this.store.delete(this.keyOf(id));
  }

  private async read(key: string): Promise<z.output<Schema> | null> {
    const body = await this.store.get(key);
    try {
      return body && this.schema.parse(JSON.parse(body.toString()));
    } catch (err) {
      this.log.error({ err, key }, 'a stored record cannot be read');
      return null;
    }
  }

  private keyOf(id: string): string {
    return `${this.folder}/${id}.json`;
  }
}
