import { availableParallelism } from 'node:os';
import {
  OffshootError,
  randomId,
  type CaptureSource,
  type Confines,
  type Lease,
  type MachineStatus,
  type SnapshotManifest,
} from '@offshoot/contracts';
import type { BootSnapshots } from './boot/boot-snapshots';
import type { Capacity } from './capacity';
import { copy, save, standAlone, type CopyParts } from './copies';
import { explain, stopping } from './failures';
import type { NodeLease } from './lease/node-lease';
import { capture } from './machine/capture';
import { captureDisks } from './machine/capture-disks';
import { requireMeans } from './machine/confinement';
import { moveIn, type MoveInParts, type StartRequest } from './move-in';
import type { Tenant } from './roster';
import type { Snapshot } from './storage/device-state';
import { throttle } from './throttle';

const RESTORE_HOLD_MS = 5000;

export interface LifecycleParts extends MoveInParts, CopyParts {
  nodeDir: string;
  /** Names this process. */
  incarnation: string;
  nodeLease: NodeLease;
  capacity: Capacity;
  bootSnapshots: BootSnapshots;
}

const pausedStatus = ({ id, diskOnly }: SnapshotManifest, at: string): MachineStatus => ({
  state: 'paused',
  snapshotId: id,
  at,
  ...(diskOnly && { diskOnly }),
});

/** What the scheduler asks of this node: start, capture and end guests. */
export class Lifecycle {
  draining = false;
  private readonly limit = throttle(Math.max(16, 2 * availableParallelism()), RESTORE_HOLD_MS);

  constructor(private readonly parts: LifecycleParts) {}

  async start(request: StartRequest): Promise<void> {
    const { host, roster, capacity, sharing, bootSnapshots, incarnation } = this.parts;
    const { sandboxId, epoch, project, from } = request;
    if ((request.incarnation ?? incarnation) !== incarnation) {
      throw new OffshootError('unavailable', 'the node has restarted since this start was placed');
    }
    requireMeans(host.uplink, request.confines);
    // It never waits for the lease: during a lapse, the sandbox may be given to another node.
    const checkLease = host.pledge();
    return this.step('start', sandboxId, async () => {
      if (this.draining) throw stopping();
      roster.checkFresh(request);
      const earlier = roster.find(sandboxId);
      if (earlier?.epoch === epoch) return;
      if (earlier) await roster.end(earlier, 'a later epoch replaced it');
      const run = (snapshot: Snapshot) =>
        host.pool.quietly(() =>
          this.limit(() => moveIn(this.parts, request, snapshot, checkLease)),
        );
      await ('image' in from
        ? capacity.admit(from.shape, roster.size, () =>
            bootSnapshots.use({ ...from, project }, run),
          )
        : sharing.sources.use(from, (snapshot) =>
            capacity.admit(snapshot.manifest.shape, roster.size, () => run(snapshot)),
          ));
    });
  }

  /** Unless `unasked`, the pause fails if the catalogue cannot be told of it. */
  pause(
    lease: Lease,
    { unasked = false, diskOnly = false, ifIdle = false } = {},
  ): Promise<MachineStatus> {
    const { roster, snapshots, catalogue, sharing } = this.parts;
    return this.onGuest('pause', lease, async () => {
      const tenant = this.tenantOf(lease);
      if (!tenant) return this.ended(lease);
      const { project, sandboxId, epoch, machine } = tenant;
      const id = randomId();
      const keep = async (snapshot: Snapshot) => {
        await snapshots.keep(snapshot);
        await catalogue.enter(snapshot.manifest).catch(async (error: unknown) => {
          if (unasked) return;
          await snapshots.drop(id);
          throw error;
        });
      };
      const origin = { kind: 'pause', project, sandboxId, epoch } as const;
      await standAlone(this.parts, machine).catch((error: unknown) => {
        // The lender may yet return, and the guest is lost for certain if it is not paused now.
        if (!unasked) throw error;
      });
      const take = diskOnly ? captureDisks : capture;
      const taken = await this.limit(async () => {
        if (ifIdle && !machine.attendance.isOffered) return undefined;
        if (ifIdle) roster.noteQuiet(tenant);
        return take(machine, { id, origin, final: true, keep });
      });
      if (!taken) return { state: 'running' };
      const status = pausedStatus(taken.manifest, new Date().toISOString());
      void roster.end(tenant, status);
      sharing.uploader.add(id);
      return status;
    });
  }

  async snapshot(source: CaptureSource, id: string, name: string): Promise<void> {
    await this.onGuest('snapshot', source, () =>
      save(this.parts, source, id, (of) => ({ kind: 'named', ...of, name })),
    );
  }

  checkpoint(lease: Lease, id: string): Promise<{ at: string }> {
    const source = { ...lease, pausedAs: null };
    return this.onGuest('checkpoint', lease, async () => {
      const { createdAt } = await save(this.parts, source, id, (of) => ({
        kind: 'checkpoint',
        ...of,
      }));
      return { at: createdAt };
    });
  }

  forkPoint(source: CaptureSource, id: string): Promise<void> {
    return this.onGuest('fork', source, async () => {
      await this.parts.sharing.drop(id);
      await copy(this.parts, source, id, (of) => ({ kind: 'fork', ...of }));
    });
  }

  /** After a failure the guest may have some of each, until the next call. */
  confine(lease: Lease, confines: Confines, sequence: number): Promise<void> {
    const { host, roster } = this.parts;
    requireMeans(host.uplink, confines);
    return this.onGuest('change', lease, async () => {
      const tenant = roster.require(lease);
      if (sequence < (tenant.sequence ?? 0)) return;
      const { machine, sandboxId } = tenant;
      tenant.sequence = sequence;
      await machine.confinement.enforceNetwork({ sandboxId, confines });
      await machine.confinement.enforceLimits({ sandboxId, confines });
      await machine.note(machine.memory.refs);
    });
  }

  exportVolume(source: CaptureSource, name: string) {
    const { roster, volumes } = this.parts;
    return this.onGuest('saving of a volume', source, () =>
      source.pausedAs === null
        ? volumes.exportOf(roster.require(source), name)
        : volumes.exportOfSnapshot(source, name),
    );
  }

  destroy(lease: Lease): Promise<void> {
    const { roster } = this.parts;
    return roster.turns.run(lease.sandboxId, () => {
      const tenant = roster.find(lease.sandboxId);
      if (tenant && tenant.epoch <= lease.epoch) void roster.end(tenant, 'it was deleted');
      roster.fence(lease, { state: 'gone', cause: 'it was deleted', at: null });
    });
  }

  /** A guest that is frozen is neither running nor gone, so there is no answer until it is either. */
  async status(lease: Lease): Promise<MachineStatus> {
    const { roster, nodeLease } = this.parts;
    if (this.tenantOf(lease)) await nodeLease.whenHeld();
    return roster.turns.run(lease.sandboxId, async (): Promise<MachineStatus> => {
      const tenant = this.tenantOf(lease);
      await tenant?.machine.wake();
      // Whoever asks is about to send a request.
      tenant?.machine.attendance.touch();
      return tenant ? { state: 'running' } : this.ended(lease);
    });
  }

  /** Starts nothing more, and pauses every guest that it can. */
  async pauseAll(onPaused: (sandboxId: string) => void): Promise<void> {
    const { host, roster } = this.parts;
    this.draining = true;
    const pause = ({ sandboxId, epoch }: Tenant) =>
      this.pause({ sandboxId, epoch }, { unasked: true }).then(
        () => onPaused(sandboxId),
        (err: unknown) => host.log.error({ err, sandboxId }, 'a sandbox could not be paused'),
      );
    // A start that waits for image-cache must not hold up the guests that run already.
    const first = new Set(roster.all());
    await Promise.all([...first].map(pause));
    await roster.turns.idle();
    await Promise.all(
      roster
        .all()
        .filter((tenant) => !first.has(tenant))
        .map(pause),
    );
  }

  /** What became of a lease that does not run here, even before this process started. */
  private ended(lease: Lease): MachineStatus {
    const { roster, snapshots } = this.parts;
    const seen = roster.ending(lease);
    if (seen) return seen;
    const pause = snapshots.pauseOf(lease);
    const status: MachineStatus = pause
      ? pausedStatus(pause, pause.createdAt)
      : { state: 'gone', cause: 'its node restarted while it ran', at: null };
    roster.fence(lease, status);
    return status;
  }

  private tenantOf({ sandboxId, epoch }: Lease): Tenant | undefined {
    const tenant = this.parts.roster.find(sandboxId);
    return tenant?.epoch === epoch ? tenant : undefined;
  }

  /** A step for which this lease's guest, if it is here, must be running. */
  private async onGuest<T>(name: string, lease: Lease, work: () => Promise<T>): Promise<T> {
    if (this.tenantOf(lease)) await this.parts.nodeLease.whenHeld();
    return this.step(name, lease.sandboxId, async () => {
      await this.tenantOf(lease)?.machine.wake();
      return work();
    });
  }

  private step<T>(name: string, sandboxId: string, work: () => Promise<T>): Promise<T> {
    return this.parts.roster.turns.run(sandboxId, work).catch(async (cause: unknown) => {
      const error = await explain(`the ${name}`, cause, this.parts.nodeDir);
      // A node that has lost its blockd fails a start in all sorts of ways.
      throw error.code === 'internal' && name === 'start' && this.draining ? stopping() : error;
    });
  }
}
