import { availableParallelism } from 'node:os';
import {
  isBrokered,
  OffshootError,
  randomId,
  type CaptureSource,
  type Confines,
  type Lease,
  type MachineStatus,
  type SnapshotManifest,
  type SnapshotOrigin,
  type vmHostCalls,
} from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { z } from 'zod';
import type { TenantFiles } from './adoption/tenant-files';
import type { BootSnapshots } from './boot/boot-snapshots';
import type { Capacity } from './capacity';
import type { Catalogue } from './catalogue';
import { trust, TRUST_VARIABLES } from './egress/trust';
import { explain, stopping } from './failures';
import type { NodeLease } from './lease/node-lease';
import { capture } from './machine/capture';
import { captureDisks } from './machine/capture-disks';
import { requireMeans } from './machine/confinement';
import type { Host, Machine, MachineSpec } from './machine/machine';
import { restore } from './machine/restore';
import type { Berths } from './pool/berths';
import type { WarmGuests } from './pool/warm-guests';
import type { Roster, Tenant } from './roster';
import type { Sharing } from './sharing';
import type { Snapshot } from './storage/device-state';
import type { Snapshots } from './storage/snapshots';
import { throttle } from './throttle';
import type { Volumes } from './volumes';
import type { WarmImages } from './warm-images';

const RESTORE_HOLD_MS = 5000;

type StartRequest = z.output<typeof vmHostCalls.start.request>;
type SandboxOrigin = (of: Lease & { project: string }) => SnapshotOrigin;

export interface LifecycleParts {
  host: Host;
  nodeDir: string;
  /** Names this process. */
  incarnation: string;
  nodeLease: NodeLease;
  tenantFiles: TenantFiles;
  roster: Roster;
  capacity: Capacity;
  snapshots: Snapshots;
  bootSnapshots: BootSnapshots;
  catalogue: Catalogue;
  sharing: Sharing;
  volumes: Volumes;
  warmImages: WarmImages;
  berths: Berths;
  warmGuests: WarmGuests;
  /** The authority that a sandbox with secrets must trust. */
  authorityOf(sandboxId: string): Promise<string>;
}

const pausedStatus = ({ id, diskOnly }: SnapshotManifest, at: string): MachineStatus => ({
  ...{ state: 'paused', snapshotId: id, at },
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
        host.pool.quietly(() => this.limit(() => this.restore(request, snapshot, checkLease)));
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
      await this.standAlone(machine).catch((error: unknown) => {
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
      this.save(source, id, (of) => ({ kind: 'named', ...of, name })),
    );
  }

  checkpoint(lease: Lease, id: string): Promise<{ at: string }> {
    const source = { ...lease, pausedAs: null };
    return this.onGuest('checkpoint', lease, async () => {
      const { createdAt } = await this.save(source, id, (of) => ({ kind: 'checkpoint', ...of }));
      return { at: createdAt };
    });
  }

  forkPoint(source: CaptureSource, id: string): Promise<void> {
    return this.onGuest('fork', source, async () => {
      await this.parts.sharing.drop(id);
      await this.copy(source, id, (of) => ({ kind: 'fork', ...of }));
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

  private async restore(request: StartRequest, snapshot: Snapshot, checkLease: () => void) {
    const { host, roster, warmImages, tenantFiles, berths, warmGuests } = this.parts;
    const { sandboxId, epoch, project, clone, confines } = request;
    const { manifest } = snapshot;
    // A fork's child has its parent's files and variables.
    const isTemplate = manifest.origin.kind === 'boot' || manifest.origin.kind === 'named';
    const needsTrust = isTemplate && isBrokered(confines);
    const [volumes, authority] = await Promise.all([
      this.parts.volumes.resolve(project, request.volumes, manifest),
      needsTrust && this.parts.authorityOf(sandboxId),
    ]);
    const env = { ...(needsTrust && TRUST_VARIABLES), ...clone?.env };
    checkLease();
    const [terms, named] = [{ sandboxId, confines }, clone && { ...clone, sandboxId, env }];
    const berthFor = (spec: MachineSpec) => berths.take(spec, request.together);
    const machine =
      (named && volumes.length === 0 ? await warmGuests.take(snapshot, named, terms) : undefined) ??
      (await restore(host, snapshot, named, { terms, volumes, berthFor }));
    const tenant = { sandboxId, epoch, project, machine };
    try {
      if (authority) await inSpan('trust authority', () => trust(machine.guest, authority));
      await tenantFiles.enter(tenant);
      checkLease();
    } catch (error) {
      await machine.destroy();
      throw error;
    }
    roster.add(tenant);
    warmImages.note(snapshot.manifest.disk);
  }

  /** Makes a lasting snapshot, enters it in the catalogue, and has it uploaded. */
  private async save(source: CaptureSource, id: string, originOf: SandboxOrigin) {
    const { snapshots, catalogue, sharing } = this.parts;
    // A retry finds the snapshot that the first try made.
    if (!snapshots.find(id)) await this.copy(source, id, originOf);
    return snapshots.use(id, async ({ manifest }) => {
      await catalogue.enter(manifest).finally(() => sharing.uploader.add(id));
      return manifest;
    });
  }

  /** Makes snapshot `id` of a guest that goes on, or of a paused one, whose layers it shares. */
  private async copy(source: CaptureSource, id: string, originOf: SandboxOrigin): Promise<void> {
    const { host, roster, snapshots, sharing } = this.parts;
    const { sandboxId, epoch, pausedAs } = source;
    if (pausedAs === null) {
      const { project, machine } = roster.require(source);
      const origin = originOf({ project, sandboxId, epoch });
      if (origin.kind !== 'fork') await this.standAlone(machine);
      const keep = (snapshot: Snapshot) => snapshots.keep(snapshot);
      await host.pool.quietly(() => capture(machine, { id, origin, final: false, keep }));
      return;
    }
    await sharing.sources.use({ snapshotId: pausedAs }, ({ manifest, deviceState }) => {
      if (manifest.origin.kind === 'boot') throw new Error(`${pausedAs} is no sandbox's`);
      const origin = originOf({ project: manifest.origin.project, sandboxId, epoch });
      const createdAt = new Date().toISOString();
      const copied = {
        ...manifest,
        id,
        origin,
        parentId: pausedAs,
        nodeId: host.nodeId,
        createdAt,
      };
      return snapshots.keep({ manifest: copied, deviceState });
    });
  }

  /** An acknowledged snapshot must not need another node, which this guest may be reading from. */
  private standAlone({ disks, memory }: Machine): Promise<void> {
    return this.parts.sharing.loans.settle([
      ...disks.flatMap(({ stack }) => stack.refs),
      ...memory.refs,
    ]);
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
