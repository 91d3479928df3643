import { run, token, type LifecycleEvent } from '@offshoot/contracts';
import type { KV, NatsConnection } from 'nats';
import { z } from 'zod';

const BUCKET = 'offshoot_ledger';
const KEY_EXISTS = 10_071;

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

/** Running time, kept in a JetStream key-value bucket. */
export class Ledger {
  private constructor(private readonly bucket: KV) {}

  static async open(nats: NatsConnection): Promise<Ledger> {
    return new Ledger(await nats.jetstream().views.kv(BUCKET, { history: 1 }));
  }

  /** An end carries its start and is never overwritten by it, so order and repeats do not matter. */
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
  }

  /** A run that has not ended counts until `now`. */
  async usage(project: string, sandboxId: string | undefined, now: Date) {
    let runningMs = 0;
    const sandboxes = new Set<string>();
    // Text that is no id, such as a wildcard, must not become part of a subject.
    if (sandboxId === undefined || token.safeParse(sandboxId).success) {
      for await (const stored of await this.bucket.history({
        key: `${project}.${sandboxId ?? '*'}.*`,
      })) {
        const { run, sandboxId } = ledgerEntry.parse(stored.json());
        const endMs = run.endedAt === null ? now.getTime() : Date.parse(run.endedAt);
        runningMs += Math.max(0, endMs - Date.parse(run.startedAt));
        sandboxes.add(sandboxId);
      }
    }
    return { runningSeconds: runningMs / 1000, sandboxes: sandboxes.size };
  }
}
