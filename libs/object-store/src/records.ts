import type { Logger } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import type { z } from 'zod';
import type { ObjectStore } from './object-store';

const PARALLEL_READS = 32;
const SUFFIX = '.json';

/** JSON objects of one schema, in one folder of the object store. */
export class Records<Schema extends z.ZodType> {
  constructor(
    private readonly store: ObjectStore,
    private readonly folder: string,
    private readonly schema: Schema,
    private readonly log: Pick<Logger, 'error'>,
  ) {}

  /** One that cannot be parsed is logged and left alone, and counts as absent. */
  async get(id: string): Promise<z.output<Schema> | null> {
    const key = this.keyOf(id);
    const body = await this.store.get(key);
    try {
      return body && this.schema.parse(JSON.parse(body.toString()));
    } catch (err) {
      this.log.error({ err, key }, 'a stored record cannot be read');
      return null;
    }
  }

  /** Those that cannot be parsed too. */
  async ids(): Promise<string[]> {
    return (await this.store.list(this.folder))
      .filter((key) => key.endsWith(SUFFIX))
      .map((key) => key.slice(this.folder.length + 1, -SUFFIX.length));
  }

  async all(): Promise<z.output<Schema>[]> {
    const records = await pLimit(PARALLEL_READS).map(await this.ids(), (id) => this.get(id));
    return records.flatMap((record) => (record === null ? [] : [record]));
  }

  put(id: string, record: z.input<Schema>): Promise<void> {
    return this.store.put(this.keyOf(id), Buffer.from(JSON.stringify(record)));
  }

  delete(id: string): Promise<void> {
    return this.store.delete(this.keyOf(id));
  }

  private keyOf(id: string): string {
    return `${this.folder}/${id}${SUFFIX}`;
  }
}
