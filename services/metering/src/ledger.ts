import type { Bus } from '@offshoot/bus';
import { OffshootError, type LifecycleEvent } from '@offshoot/contracts';
import { untilAborted, untilAvailable } from '@offshoot/service';
import { counter } from '@offshoot/telemetry';
import type { KV } from 'nats';
import {
  documents,
  parseEntry,
  runEntry,
  STORAGE,
  type Documents,
  type Entry,
  type RunEntry,
  type StorageEntry,
} from './entries';

const BUCKET = 'offshoot_ledger';
const WRONG_REVISION = 10_071;
const OPEN_MS = 60_000;
const READ_MS = 120_000;
const TAIL_MS = 1000;

const metered = counter('offshoot.metering.running.seconds', 'Running time of the runs that ended');

const unavailable = (cause: unknown) =>
  Promise.reject(new OffshootError('unavailable', 'the ledger cannot be read just now', { cause }));

/** The facts of usage, kept in a JetStream key-value bucket. */
export class Ledger {
  private constructor(private readonly bucket: KV) {}

  /** JetStream may have no leader yet, or be making the bucket for another replica. */
  static async open({ nats, streamReplicas: replicas }: Pick<Bus, 'nats' | 'streamReplicas'>) {
    const open = () =>
      nats.jetstream().views.kv(BUCKET, { history: 1, replicas }).catch(unavailable);
    return new Ledger(await untilAvailable(OPEN_MS, open));
  }

  /**
   * An end carries its start, and is written once and never again. So order, repeats and races do
   * not matter.
   */
  async record({ sandbox, run }: LifecycleEvent): Promise<void> {
    if (!run) return;
    const { id: sandboxId, project, template, nodeId, vcpus, memoryMib, labels } = sandbox;
    const entry: RunEntry = {
      version: 1,
      sandboxId,
      template,
      nodeId,
      vcpus,
      memoryMib,
      labels,
      groupId: sandbox.group?.id,
      run,
    };
    const written = await this.change(`${project}.${sandboxId}.${run.number}`, (found) => {
      const ends = run.endedAt !== null && runEntry.safeParse(found).data?.run.endedAt === null;
      return found === undefined || ends ? entry : undefined;
    });
    if (written && run.endedAt !== null) {
      metered.add(Math.max(0, Date.parse(run.endedAt) - Date.parse(run.startedAt)) / 1000);
    }
  }

  async recordStorage(project: string, { atMs, bytes }: Omit<StorageEntry, 'version'>) {
    const entry: StorageEntry = { version: 1, atMs, bytes };
    await this.change(`${project}.${STORAGE}.${atMs}`, (found) => (found ? undefined : entry));
  }

  async document<Name extends keyof Documents>(name: Name): Promise<Documents[Name] | undefined> {
    const stored = await this.bucket.get(name).catch(unavailable);
    return stored ? (documents[name].parse(stored.json()) as Documents[Name]) : undefined;
  }

  /** `amend` may run again, and returns undefined to leave the document as it is. */
  async amend<Name extends keyof Documents>(
    name: Name,
    amend: (found: Documents[Name] | undefined) => Documents[Name] | undefined,
  ): Promise<void> {
    await this.change(name, (found) =>
      amend(found === undefined ? found : (documents[name].parse(found) as Documents[Name])),
    );
  }

  /**
   * Shows `take` the entries that were written after the revision `after`, and returns the last
   * revision read. A run may come as begun and then as ended, but never twice as ended.
   */
  async read(
    { project = '*', sandboxId = '*', after = 0 },
    take: (entry: Entry) => void,
  ): Promise<number> {
    let caughtUp = () => {};
    const end = new Promise<void>((resolve) => (caughtUp = resolve));
    const key = `${project}.${sandboxId}.*`;
    const watch = await this.bucket
      .watch({ key, resumeFromRevision: after + 1, initializedFn: caughtUp })
      .catch(unavailable);
    let isWhole = false;
    const finish = () => {
      isWhole = true;
      watch.stop();
    };
    // The client counts what there was at the start. A run that has ended since has moved past that.
    void end.then(() => (watch.getReceived() === 0 ? finish() : setTimeout(finish, TAIL_MS)));
    const collect = async () => {
      for await (const stored of watch) {
        if (stored.revision > after) take(parseEntry(stored.key, stored.json()));
        after = Math.max(after, stored.revision);
        if (stored.delta === 0) return;
      }
      if (!isWhole) throw new Error('the read was cut short');
    };
    await untilAborted(collect(), AbortSignal.timeout(READ_MS))
      .finally(() => watch.stop())
      .catch((error: unknown) => {
        if (error instanceof OffshootError) throw error;
        return unavailable(error);
      });
    return after;
  }

  /** Replaces a value unless somebody else does first, in which case `next` is asked again. */
  private async change(key: string, next: (found: unknown) => object | undefined) {
    for (;;) {
      const stored = await this.bucket.get(key).catch(unavailable);
      const value = next(stored?.json());
      if (value === undefined) return false;
      try {
        await this.bucket.put(key, JSON.stringify(value), { previousSeq: stored?.revision ?? 0 });
        return true;
      } catch (error) {
        const code = (error as { api_error?: { err_code?: number } }).api_error?.err_code;
        if (code !== WRONG_REVISION) return unavailable(error);
      }
    }
  }
}
