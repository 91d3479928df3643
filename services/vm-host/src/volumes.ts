import type { Bus } from '@offshoot/bus';
import {
  OffshootError,
  snapshotStoreCalls,
  type CaptureSource,
  type Mount,
  type MountedVolume,
  type SnapshotManifest,
} from '@offshoot/contracts';
import { untilAborted } from '@offshoot/service';
import type { Machine } from './machine/machine';
import type { Mounted } from './machine/mounts';
import type { Tenant } from './roster';
import type { Sharing } from './sharing';

const SYNC_DEADLINE_MS = 120_000;
const SALVAGE_MS = 120_000;

function named<T>(found: T | undefined, name: string): T {
  if (found) return found;
  throw new OffshootError('not_found', `the sandbox has no volume ${JSON.stringify(name)}`);
}

/** Brings volumes from the object store to guests, and back. */
export class Volumes {
  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly sharing: Pick<Sharing, 'sources' | 'publish'>,
  ) {}

  /** A snapshot has its own state of each. The sandbox says how it may use that, since a fork only copies. */
  resolve(project: string, mounts: Mount[], manifest: SnapshotManifest): Promise<MountedVolume[]> {
    const resolve = async (mount: Mount) => {
      const { name } = mount;
      const { id, generation, sizeBytes, layers } =
        manifest.volumes?.find((each) => each.name === name) ??
        (await this.bus.call(snapshotStoreCalls.volume, { project, name }));
      return { ...mount, id, generation, sizeBytes, layers };
    };
    return Promise.all(mounts.map(resolve));
  }

  /** In the tenant's turn. The guest goes on. */
  async exportOf({ machine, epoch }: Tenant, name: string) {
    const { mounts, guest, host } = machine;
    const mounted = named(
      mounts.all.find(({ volume }) => volume.name === name),
      name,
    );
    await mounts.sync(guest, SYNC_DEADLINE_MS * host.timeoutScale, [mounted]);
    if (!mounted.isSynced)
      throw new OffshootError('unavailable', 'its guest did not write out its cache');
    return { ...(await this.cut(machine, mounted)), epoch };
  }

  exportOfSnapshot({ pausedAs, epoch }: CaptureSource, name: string) {
    return this.sharing.sources.use({ snapshotId: pausedAs ?? '' }, async ({ manifest }) => {
      const { origin, createdAt: at } = manifest;
      const volume = named(
        manifest.volumes?.find((each) => each.name === name),
        name,
      );
      if (volume.unsynced) {
        const message = "some of it may be only in the sandbox's memory, so resume that first";
        throw new OffshootError('wrong_state', message);
      }
      const layers = await this.sharing.publish(volume.layers);
      return { volume: { ...volume, layers }, at, epoch: 'epoch' in origin ? origin.epoch : epoch };
    });
  }

  /** Saves what a guest that has crashed had written to its volumes, which is all that it synced. */
  async salvage({ machine, project, sandboxId, epoch }: Tenant): Promise<void> {
    const signal = AbortSignal.timeout(SALVAGE_MS * machine.host.timeoutScale);
    for (const mounted of machine.mounts.all.filter(({ volume }) => volume.mode === 'write')) {
      const { volume, at } = await untilAborted(this.cut(machine, mounted), signal);
      const stamp = { sandboxId, epoch, at };
      await this.bus.call(snapshotStoreCalls.saveVolume, { project, volume, stamp });
    }
  }

  /** To the filesystem, a seal under a running guest is a power cut at that moment. */
  private async cut({ host }: Machine, { volume, disk }: Mounted) {
    await disk.prepare();
    const at = new Date().toISOString();
    await disk.seal();
    const local = await disk.finish();
    const layers = await host.layers.whileHeld(local, () => this.sharing.publish(local));
    return { volume: { ...volume, layers }, at };
  }
}
