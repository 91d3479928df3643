import { hasCode, OffshootError, sharedBoot } from '@offshoot/contracts';
import pLimit from 'p-limit';
import { inBatches } from './batches';
import { Boots } from './boots';
import { Catalogue } from './catalogue';
import { artifactShelf } from './kept/artifacts';
import { volumeShelf } from './kept/volumes';
import { NamesIndex } from './names-index';
import { decode, decodeImage, decodeSnapshot, oldEntry, parseDeletionKey } from './objects';
import { inTurn, type Parts } from './parts';
import { script } from './redis-index';

const BATCH = 500;
const PARALLEL_READS = 16;
const READS_OF_ONE = 3;

/** An object that has left the index meanwhile gets no stamp, since nothing would remove it. */
const STAMP = script(`
call('HDEL', 'unreadable', ARGV[1])
if call('HEXISTS', 'roots', ARGV[1]) == 1 then call('HSET', 'checked', ARGV[1], ARGV[2]) end`);

/**
 * Brings into the index what the bucket has. It reads only the objects that are new or changed
 * since they were last `checked`, so it serves both a rebuild and each round of the collector, where
 * it finds what a replica wrote just before it died.
 */
export class Intake {
  private readonly catalogue: Catalogue;

  /** During a rebuild it takes no turns, since their holders are waiting for the rebuild. */
  constructor(
    private readonly parts: Parts,
    private readonly during: { rebuild: boolean; signal: AbortSignal },
  ) {
    this.catalogue = new Catalogue(parts.index);
  }

  async run(): Promise<void> {
    const { store, index } = this.parts;
    const suspects = new Set(await index.command<string[]>('HKEYS', 'unreadable'));
    // Deletions come first, and snapshots keep a name that an image has too.
    await this.takeDeletions();
    const takers = {
      snapshots: (key: string, body: Buffer) => this.takeSnapshot(key, body),
      catalogue: (key: string, body: Buffer) => this.takeOldEntry(key, body),
      templates: (key: string, body: Buffer) => this.takeImage(key, body),
      boots: (key: string, body: Buffer) => this.takeBoot(key, body),
      volumes: this.takerOf(volumeShelf(this.parts)),
      artifacts: this.takerOf(artifactShelf(this.parts)),
    };
    for (const [folder, take] of Object.entries(takers)) {
      for await (const objects of inBatches(store.scan(folder), BATCH)) {
        const keys = objects.map(({ key }) => key);
        const stamps = await index.command<(string | null)[]>('HMGET', 'checked', ...keys);
        await pLimit(PARALLEL_READS).map(objects, async ({ key, sizeBytes, modifiedAt }, at) => {
          this.during.signal.throwIfAborted();
          const stamp = `${sizeBytes} ${modifiedAt.getTime()}`;
          const suspect = suspects.delete(key);
          if (suspect || stamps[at] !== stamp) await this.check(key, stamp, take);
        });
      }
    }
    for (const key of suspects) await index.command('HDEL', 'unreadable', key);
  }

  private async check(key: string, stamp: string, take: (key: string, body: Buffer) => unknown) {
    const { index, log } = this.parts;
    try {
      const body = await this.read(key);
      if (!body) return;
      await take(key, body);
      await index.run(STAMP, key, stamp);
    } catch (err) {
      if (!hasCode(err, 'corrupt')) throw err;
      if (await index.command<number>('HSET', 'unreadable', key, 1)) {
        log.error({ err, key }, 'a stored object cannot be read, and is left alone');
      }
    }
  }

  /**
   * A store reports a bad disk under one object as it does its own outage. So an object that keeps
   * failing while the store answers counts as damaged, or it would hold up a rebuild for ever.
   */
  private async read(key: string): Promise<Buffer | null> {
    const { store } = this.parts;
    for (let attempt = 1; ; attempt++) {
      try {
        return await store.get(key);
      } catch (cause) {
        if (!hasCode(cause, 'unavailable')) throw cause;
        await store.check();
        if (attempt < READS_OF_ONE) continue;
        throw new OffshootError('corrupt', `the store cannot read ${key}`, { cause });
      }
    }
  }

  private async takeDeletions(): Promise<void> {
    for await (const { key } of this.parts.store.scan('deleted')) {
      const deletion = parseDeletionKey(key);
      if (!deletion) continue;
      const { id, nodeId } = deletion;
      const forgotten = !this.during.rebuild && (await this.catalogue.stateOf(id)) === 'unknown';
      // Its node has been away for too long to be told. If it returns, its commit brings an entry.
      if (!forgotten) await this.catalogue.discardFound(id, nodeId, { marked: true });
    }
  }

  private async takeSnapshot(key: string, body: Buffer): Promise<void> {
    const { snapshot, ...notes } = decodeSnapshot(key, body);
    await this.catalogue.enter('found', snapshot.manifest, notes);
  }

  private async takeOldEntry(key: string, body: Buffer): Promise<void> {
    const { manifest, discarded } = decode(oldEntry, key, body);
    const { id, nodeId } = manifest;
    if (discarded) return this.catalogue.discardFound(id, nodeId, { marked: false });
    await this.catalogue.enter('old', manifest);
    if ((await this.catalogue.stateOf(id)) === 'stored') await this.parts.store.delete(key);
  }

  private async takeImage(key: string, body: Buffer): Promise<void> {
    const { store, index } = this.parts;
    const { project } = decodeImage(key, body);
    await this.unchanging(`project:${project}`, key, body, async (latest) => {
      // A snapshot has the name, so whoever wrote this was never told that it had worked.
      if (!(await new NamesIndex(index).putImage(decodeImage(key, latest)))) {
        await store.delete(key);
      }
    });
  }

  private async takeBoot(key: string, body: Buffer): Promise<void> {
    const bootKey = key.replace(/^boots\/|\.json$/g, '');
    await this.unchanging(`boot:${bootKey}`, key, body, (latest) =>
      new Boots(this.parts).enter(bootKey, decode(sharedBoot, key, latest)),
    );
  }

  private takerOf(shelf: { take(key: string, body: Buffer): Promise<void> }) {
    return (key: string, body: Buffer) =>
      this.unchanging(key, key, body, (latest) => shelf.take(key, latest));
  }

  /** Runs `work` on an object as it is in its writers' turn, if it is still there. */
  private unchanging(
    turn: string,
    key: string,
    body: Buffer,
    work: (latest: Buffer) => Promise<void>,
  ): Promise<void> {
    if (this.during.rebuild) return work(body);
    return inTurn(this.parts, turn, async () => {
      const latest = await this.parts.store.get(key);
      if (latest) await work(latest);
    });
  }
}
