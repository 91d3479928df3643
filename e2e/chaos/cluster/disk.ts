import { mkdir, open, rm, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { waitFor } from '@offshoot/testing';
import { run } from './shell';

export type DiskKind = 'ext4 on a loop device' | 'tmpfs';

/** ext4's shutdown ioctl, with the flag that flushes neither data nor the journal. */
const CUT_POWER = `import fcntl, os, struct, sys
fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0x8004587D, struct.pack("I", 2))`;

/** A small filesystem. `enter` is the command prefix that leads into the machine that mounts it. */
export class Disk {
  private constructor(
    readonly kind: DiskKind,
    readonly dir: string,
  ) {}

  static async create(kind: DiskKind, dir: string, sizeMib: number): Promise<Disk> {
    await mkdir(dir, { recursive: true });
    if (kind === 'tmpfs') await run('mount', '-t', 'tmpfs', '-o', `size=${sizeMib}m`, 'disk', dir);
    else await run('mkfs.ext4', '-q', '-m', '0', '-b', '4096', `${dir}.img`, `${sizeMib}M`);
    return new Disk(kind, dir);
  }

  /** Loop devices where this machine allows them. */
  static async probe(dir: string): Promise<DiskKind> {
    try {
      const disk = await Disk.create('ext4 on a loop device', dir, 16);
      await disk.mount();
      await run('umount', dir);
      return disk.kind;
    } catch {
      // The report says which kind the run had.
      return 'tmpfs';
    }
  }

  /** The loop device is freed with the last mount namespace that has it. */
  async mount(enter: string[] = []): Promise<void> {
    if (this.kind === 'tmpfs') return;
    await waitFor(async () => (await run('losetup', '--associated', `${this.dir}.img`)) === '');
    await run(...enter, 'mount', '-o', 'loop', `${this.dir}.img`, this.dir);
  }

  /** Loses all that was not synced. A tmpfs cannot do that. */
  async cutPower(enter: string[] = []): Promise<void> {
    if (this.kind !== 'tmpfs') await run(...enter, 'python3', '-c', CUT_POWER, this.dir);
  }

  /** After a power cut, for a disk of the control plane that nothing uses any more. */
  async remount(): Promise<void> {
    if (this.kind === 'tmpfs') return;
    await waitFor(() => run('umount', this.dir));
    await this.mount();
  }

  async destroy(): Promise<void> {
    if (this.kind === 'tmpfs') await run('umount', '--lazy', this.dir);
    else await rm(`${this.dir}.img`);
  }
}

/** Takes all but `leftBytes` of the filesystem at `dir`, until the returned function is called. */
export async function fill(dir: string, leftBytes: number): Promise<() => Promise<void>> {
  const filler = join(dir, 'filler');
  await (await open(filler, 'w')).close();
  const { bavail, bsize } = await statfs(dir);
  const length = `${Math.max(bavail * bsize - leftBytes, 1)}`;
  // Others write meanwhile. On ext4, what a call that ran out of space had taken stays taken.
  await run('fallocate', '--length', length, filler).catch((error: Error) => {
    if (!error.message.includes('No space')) throw error;
  });
  return () => rm(filler);
}
