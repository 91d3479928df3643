import { blobKey, OffshootError, type BlobRef } from '@offshoot/contracts';
import type { z } from 'zod';
import { decodeChecked, encodeChecked } from '../objects';
import { inTurn, type Parts } from '../parts';
import { script } from '../redis-index';
import { retain } from '../retain';
import { chargeOf } from '../storage';

/** `FOLDER:PROJECT` holds each record by its name, and `order-of-FOLDER:PROJECT` their places in a list. */
const ENTER = script(`
local list, name, place, key, json, digests, charge = unpack(ARGV)
local before = call('HGET', 'places', key)
if before then call('ZREM', 'order-of-' .. list, before) end
if json == '' then
  call('HDEL', list, name)
  call('HDEL', 'places', key)
  call('HDEL', 'unreadable', key)
  return forgetObject(key)
end
call('HSET', list, name, json)
call('HSET', 'places', key, place)
call('ZADD', 'order-of-' .. list, 0, place)
setRoots(key, digests)
setCharge(key, charge)`);

const PAGE = script(`
local list, after, limit = unpack(ARGV)
local page = {}
for _, place in ipairs(call('ZRANGEBYLEX', 'order-of-' .. list, '(' .. after, '+', 'LIMIT', 0, limit)) do
  table.insert(page, {place, call('HGET', list, string.match(place, '%S+$'))})
end
return page`);

/** What may be a record's name, and so part of its key. */
const NAME = /^[A-Za-z0-9][\w.-]{0,62}$/;

export interface Kind<Kept> {
  folder: string;
  schema: z.ZodType<Kept>;
  nameOf(kept: Kept): string;
  /** Lists are in order of this, which ends with its name. */
  placeOf(kept: Kept): string;
  blobsOf(kept: Kept): BlobRef[];
}

/** Records that keep blobs for a project until it deletes them: one object each, and an index for lists. */
export class Shelf<Kept extends { project: string }> {
  constructor(
    private readonly parts: Parts,
    private readonly kind: Kind<Kept>,
  ) {}

  /** From the bucket, which is never behind. */
  async find(project: string, name: string): Promise<Kept | undefined> {
    const key = this.keyOf(project, name);
    const body = NAME.test(name) && (await this.parts.store.get(key));
    return body ? this.decode(key, body) : undefined;
  }

  /** Stores what `next` makes of a record, unless that is the record itself. */
  change(
    project: string,
    name: string,
    next: (found?: Kept) => Promise<Kept> | Kept,
  ): Promise<Kept> {
    const key = this.keyOf(project, name);
    return inTurn(this.parts, key, async (lost) => {
      const found = await this.find(project, name);
      const kept = await next(found);
      if (kept !== found) {
        await this.requireBlobs(kept);
        lost.throwIfAborted();
        await this.parts.store.put(key, encodeChecked(kept));
      }
      await this.enter(kept);
      return kept;
    });
  }

  /** The index answers for an object that is damaged, or that a deletion which was cut short removed. */
  remove(project: string, name: string): Promise<Kept | undefined> {
    const key = this.keyOf(project, name);
    const { index, store } = this.parts;
    return inTurn(this.parts, key, async () => {
      const indexed = await index.command<string | null>('HGET', this.listOf(project), name);
      const found = indexed
        ? this.kind.schema.parse(JSON.parse(indexed))
        : await this.find(project, name);
      if (!found) return undefined;
      await store.delete(key);
      await index.run(ENTER, this.listOf(project), name, '', key, '', '', '');
      return found;
    });
  }

  async page(project: string, { limit, after = '' }: { limit: number; after?: string }) {
    const rows = await this.parts.index.run<[string, string][]>(
      PAGE,
      this.listOf(project),
      after,
      limit + 1,
    );
    return {
      items: rows.slice(0, limit).map(([, json]) => this.kind.schema.parse(JSON.parse(json))),
      next: rows.length > limit ? (rows[limit - 1]?.[0] ?? null) : null,
    };
  }

  /** Indexes an object that the bucket has. */
  take(key: string, body: Buffer): Promise<void> {
    return this.enter(this.decode(key, body));
  }

  private async requireBlobs(kept: Kept): Promise<void> {
    const blobs = this.kind.blobsOf(kept);
    await retain(
      this.parts,
      blobs.map(({ digest }) => digest),
    );
    for (const { digest, sizeBytes } of blobs) {
      if ((await this.parts.store.size(blobKey(digest))) === sizeBytes) continue;
      throw new OffshootError('corrupt', `the object store has lost ${digest}`);
    }
  }

  private async enter(kept: Kept): Promise<void> {
    const { project } = kept;
    const [name, blobs] = [this.kind.nameOf(kept), this.kind.blobsOf(kept)];
    await this.parts.index.run(
      ENTER,
      ...[this.listOf(project), name, this.kind.placeOf(kept), this.keyOf(project, name)],
      ...[
        JSON.stringify(kept),
        blobs.map(({ digest }) => digest).join(' '),
        chargeOf(project, blobs),
      ],
    );
  }

  private decode(key: string, body: Buffer): Kept {
    const isHere = (kept: Kept) => this.keyOf(kept.project, this.kind.nameOf(kept)) === key;
    return decodeChecked(this.kind.schema.refine(isHere, 'of another name'), key, body);
  }

  private listOf(project: string): string {
    return `${this.kind.folder}:${project}`;
  }

  private keyOf(project: string, name: string): string {
    return `${this.kind.folder}/${project}.${name}.json`;
  }
}
