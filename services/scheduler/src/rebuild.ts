import { setTimeout as sleep } from 'node:timers/promises';
import { snapshotStoreCalls, type Sandbox, type SnapshotSummary } from '@offshoot/contracts';
import { viaRedis, type Locks } from '@offshoot/redis';
import { restoreSteps } from './history/rebuilding';
import { keys } from './keys';
import type { Parts } from './parts';
import { NoRoom } from './placement';
import { recordOf, type SandboxRecord } from './record';
import { Conflict } from './records';
import type { Scripts } from './scripts';

const PROGRESS = `
redis.call('HSETNX', '${keys.cluster}', 'beganMs', now)
local state = redis.call('HMGET', '${keys.cluster}', 'beganMs', 'rebuilt', 'fenced')
return {state[1], now - state[1], state[2] and 1 or 0, state[3] and 1 or 0}`;

/** Redis may have been emptied once more meanwhile. */
const NOTE = `
if redis.call('HGET', '${keys.cluster}', 'beganMs') ~= input.beganMs then return end
redis.call('HSET', '${keys.cluster}', input.step, 1)`;

/** The next epoch. One after a rebuild is the time in seconds, which is above any forgotten one. */
export const epochAfter = ({ sandbox: { epoch }, rebuilt }: SandboxRecord) =>
  Math.max(epoch + 1, rebuilt ? Math.floor(Date.now() / 1000) : 0);

/** Makes the records anew from the object store, whenever Redis is found empty. */
export class Rebuild {
  /** `clusterSize` is how many nodes there are at most, if that is known. */
  constructor(
    private readonly parts: Pick<Parts, 'bus' | 'log' | 'records' | 'nodes' | 'steps'>,
    private readonly scripts: Scripts,
    private readonly locks: Locks,
    private readonly clusterSize = Infinity,
  ) {}

  /** Takes the next step, if there is one. */
  async advance(): Promise<void> {
    const { beganMs, elapsedMs, rebuilt, fenced } = await this.progress();
    if (!rebuilt) {
      await this.locks.tryRun('rebuild', async () => {
        await this.restoreAll();
        await this.scripts.run(NOTE, { beganMs, step: 'rebuilt' });
      });
    } else if (!fenced && (await this.allAccountedFor(elapsedMs))) {
      await this.scripts.run(NOTE, { beganMs, step: 'fenced' });
    }
  }

  /** Refuses to start a rebuilt sandbox while some node may be running it unknown to us. */
  async requireFenced(): Promise<void> {
    if (await viaRedis(this.scripts.redis.hexists(keys.cluster, 'fenced'))) return;
    const { leaseMs, marginMs } = this.scripts.limits;
    const leftMs = Math.max(0, leaseMs + marginMs - (await this.progress()).elapsedMs);
    const why = 'its record was rebuilt, and a node that has not been heard since may still run it';
    throw new NoRoom('unavailable', `${why}; that ends in about ${Math.ceil(leftMs / 1000)} s`);
  }

  /** Waits until each node that is up has had the time to enter an empty Redis. */
  async nodesHeard(): Promise<void> {
    const { elapsedMs, fenced } = await this.progress();
    if (!fenced) await sleep(Math.max(0, this.scripts.limits.outageMs - elapsedMs));
  }

  /** For a sandbox whose stored manifest could not be read at the rebuild. True if it has one now. */
  async restoreLate(sandboxId: string): Promise<boolean> {
    const { bus } = this.parts;
    const [found] = (await bus.call(snapshotStoreCalls.storedSandboxes, { only: sandboxId }))
      .sandboxes;
    if (found) await this.restore(found.sandbox, found.manifest);
    return found !== undefined;
  }

  /** When Redis was last found empty. */
  async beganMs(): Promise<number> {
    return Number((await this.progress()).beganMs);
  }

  private async progress() {
    const [beganMs, elapsedMs, rebuilt, fenced] =
      await this.scripts.run<[string, number, number, number]>(PROGRESS);
    return { beganMs, elapsedMs, rebuilt, fenced };
  }

  /** Each node has had its guests checked or has frozen them, even one that we never heard of. */
  private async allAccountedFor(elapsedMs: number): Promise<boolean> {
    const { leaseMs, marginMs } = this.scripts.limits;
    const { redis } = this.scripts;
    const allKnown = (await viaRedis(redis.scard(keys.nodeIds))) >= this.clusterSize;
    if (!allKnown && elapsedMs < leaseMs + marginMs) return false;
    return (await this.parts.nodes.all()).every(({ dead, doubts }) => dead || doubts === undefined);
  }

  private async restoreAll(): Promise<void> {
    const { bus, log } = this.parts;
    let after: string | undefined;
    let count = 0;
    do {
      const page = await bus.call(snapshotStoreCalls.storedSandboxes, { after });
      await Promise.all(page.sandboxes.map((each) => this.restore(each.sandbox, each.manifest)));
      count += page.sandboxes.length;
      after = page.next ?? undefined;
    } while (after !== undefined);
    if (count > 0)
      log.warn({ count }, 'Redis was empty: records were rebuilt from the object store');
  }

  private async restore(sandbox: Sandbox, manifest: SnapshotSummary): Promise<void> {
    const { id, origin, nodeId, createdAt: capturedAt, vmm, diskOnly } = manifest;
    if (origin.kind !== 'pause' && origin.kind !== 'checkpoint') return;
    if (sandbox.history && (await this.parts.records.find(sandbox.id))) return;
    const { step, nextStep = 0 } = sandbox.history
      ? await restoreSteps(this.parts, sandbox, manifest)
      : {};
    const stored = { id, originId: nodeId, capturedAt, vmm, diskOnly, step, number: 1 };
    // Events and runs are told apart by sequence, so it must be above any forgotten one.
    const before = recordOf({ ...sandbox, state: 'deleted', sequence: Date.now() });
    // A port may have been made private since the snapshot.
    before.sandbox.publicPorts = [];
    before.nextStep = before.branchedAt = nextStep;
    const change = {
      state: origin.kind === 'pause' ? 'paused' : 'lost',
      nodeId,
      epoch: origin.epoch,
      step: step ?? null,
      parked: false,
      startTraceId: null,
      cause: `the scheduler lost its records, and rebuilt this one from its last stored ${origin.kind}`,
      notes: { rebuilt: true, snapshots: { latest: stored, stored, uploading: null } },
    } as const;
    await this.parts.records.save(before, change, { ifAbsent: true }).catch((error: unknown) => {
      if (!(error instanceof Conflict)) throw error;
    });
  }
}
