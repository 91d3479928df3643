import type { ListedExport } from '@offshoot/block-client';
import { OffshootError, type MountedVolume } from '@offshoot/contracts';
import { GuestError, isGuestError, type GuestClient } from '@offshoot/guest-client';
import type { Vm } from '@offshoot/vmm';
import { Disk } from '../storage/disk';
import type { Storage } from '../storage/layer-stack';

export interface Mounted {
  /** As it was when this guest started. */
  volume: MountedVolume;
  disk: Disk;
  /** False if the guest did not write out its cache when it was last asked. */
  isSynced: boolean;
}

/** One guest's volumes, in the order of their drives. Each is a disk of its own, under a private top. */
export class Mounts {
  readonly all: Mounted[] = [];

  constructor(private readonly storage: Storage) {}

  /** With `listed`, it takes over the open disks of an earlier process. `close` follows even a failure. */
  async open(volumes: MountedVolume[], listed?: ListedExport[]): Promise<void> {
    for (const [drive, volume] of volumes.entries()) {
      const open = listed?.[drive];
      const disk = await (open
        ? Disk.adopt(this.storage, open, volume.layers)
        : Disk.open(this.storage, volume.layers, volume.sizeBytes));
      this.all.push({ volume, disk, isSynced: true });
    }
  }

  get disks(): Disk[] {
    return this.all.map(({ disk }) => disk);
  }

  /** Gives a guest the volumes from the drive `first` on, which its memory does not know yet. */
  async mount(vm: Vm, guest: GuestClient, first: number): Promise<void> {
    for (const [drive, { volume, disk }] of [...this.all.entries()].slice(first)) {
      const { name, path, mode, generation, layers } = volume;
      await vm.insert(drive, disk.served);
      const blank = generation === 0 && !layers.some(({ own, digest }) => own ?? !digest);
      await guest
        .call('volume.mount', { drive, path, readOnly: mode === 'read', blank })
        .catch((cause: unknown) => {
          if (!(cause instanceof GuestError) || ['closed', 'unresponsive'].includes(cause.code))
            throw cause;
          const message = `volume ${name} cannot be mounted: ${cause.message.slice(0, 300)}`;
          throw new OffshootError('invalid_request', message, { cause });
        });
    }
  }

  /** Has the guest write out its cache of them. It never fails, and leaves `isSynced` to say how it went. */
  async sync(guest: GuestClient, deadlineMs: number, some = this.all): Promise<void> {
    const sync = async (mounted: Mounted) => {
      mounted.isSynced = await guest
        .call('volume.sync', { path: mounted.volume.path }, { deadlineMs })
        .then(
          () => true,
          // To remove the path, the guest had to unmount it.
          (error: unknown) => isGuestError(error, 'not_found'),
        );
    };
    await Promise.all(some.filter(({ volume }) => volume.mode !== 'read').map(sync));
  }

  /** Completes their sealed tops, and gives them as they then are. */
  finish(): Promise<MountedVolume[]> {
    const finish = async ({ volume, disk, isSynced }: Mounted) => ({
      ...volume,
      layers: await disk.finish(),
      ...(!isSynced && { unsynced: true as const }),
    });
    return Promise.all(this.all.map(finish));
  }

  async close(): Promise<void> {
    await Promise.all(this.disks.map((disk) => disk.close()));
  }
}
