import type { Bus } from '@offshoot/bus';
import { OffshootError, run, token, type LifecycleEvent, type Run } from '@offshoot/contracts';
import { untilAborted, untilAvailable } from '@offshoot/service';
import { counter } from '@offshoot/telemetry';
import type { KV } from 'nats';
import { z } from 'zod';

const BUCKET = 'offshoot_ledger';
const KEY_EXISTS = 10_071;
const OPEN_MS = 60_000;
const READ_MS = 60_000;

const metered = counter('offshoot.metering.running.seconds', 'Running time of the runs that ended');

/** A stored format: one run of one sandbox, under the key `<project>.<sandbox>.<run number>`. */
const ledgerEntry = z.object({
  version: z.literal(1),
  sandboxId: z.string(),
  template: z.string(),
  nodeId: z.string(),
  vcpus: z.number(),
  memoryMib: z.number(),
  labels: z.record(z.string(), z.string()),
  run,
});
type Entry = z.infer<typeof ledgerEntry>;

const unavailable = (cause: unknown) =>
  Promise.reject(new OffshootError('unavailable', 'the ledger cannot be read just now', { cause }));

/** A sandbox runs in one place at a time, so a run whose end has not arrived is over when a later one starts. */
function runningMsOf(runs: Run[], nowMs: number): number {
  let [totalMs, nextStartMs] = [0, nowMs];
  for (const { startedAt, endedAt } of runs.sort((a, b) => b.number - a.number)) {
    const startMs = Date.parse(startedAt);
    totalMs += Math.max(0, (endedAt === null ? nextStartMs : Date.parse(endedAt)) - startMs);
    nextStartMs = Math.min(nowMs, startMs);
  }
  return totalMs;
}

/** Running time, kept in a JetStream key-value bucket. */
export class Ledger {
  private constructor(private readonly bucket: KV) {}

  /** JetStream may have no leader yet, or be making the bucket for another replica. */
  static async open({ nats, streamReplicas: replicas }: Pick<Bus, 'nats' | 'streamReplicas'>) {
    const open = () =>
      nats.jetstream().views.kv(BUCKET, { history: 1, replicas }).catch(unavailable);
    return new Ledger(await untilAvailable(OPEN_MS, open));
  }

  /** An end carries its start and is never overwritten by it, so order, repeats and races do not matter. */
  async record({ sandbox, run }: LifecycleEvent): Promise<void> {
    if (!run) return;
    const { id, project, template, nodeId, vcpus, memoryMib, labels } = sandbox;
    const entry: Entry = {
      version: 1,
      sandboxId: id,
      template,
      nodeId,
      vcpus,
      memoryMib,
      labels,
      run,
    };
    const key = `${project}.${id}.${run.number}`;
    try {
      await this.bucket[run.endedAt === null ? 'create' : 'put'](key, JSON.stringify(entry));
    } catch (error) {
      const code = (error as { api_error?: { err_code?: number } }).api_error?.err_code;
      if (code !== KEY_EXISTS) throw error;
    }
    if (run.endedAt !== null) metered.add(runningMsOf([run], Infinity) / 1000);
  }

  /** A run that has not ended counts until `now`. */
  async usage(project: string, sandboxId: string | undefined, now: Date) {
    // Text that is no id, such as a wildcard, must not become part of a subject.
    const isId = sandboxId === undefined || token.safeParse(sandboxId).success;
    const entries = isId
      ? await this.read(`${project}.${sandboxId ?? '*'}.*`).catch(unavailable)
      : [];
    const runs = new Map<string, Run[]>();
    for (const { sandboxId, run } of entries) {
      if (!runs.get(sandboxId)?.push(run)) runs.set(sandboxId, [run]);
    }
    let runningMs = 0;
    for (const ofSandbox of runs.values()) runningMs += runningMsOf(ofSandbox, now.getTime());
    return { runningSeconds: runningMs / 1000, sandboxes: runs.size };
  }

  /** An entry that is written meanwhile comes twice, and counts as it came last. */
  private async read(key: string): Promise<Entry[]> {
    const entries = new Map<string, Entry>();
    const history = await this.bucket.history({ key });
    const collect = async () => {
      for await (const stored of history) entries.set(stored.key, ledgerEntry.parse(stored.json()));
    };
    await untilAborted(collect(), AbortSignal.timeout(READ_MS)).finally(() => history.stop());
    return [...entries.values()];
  }
}
