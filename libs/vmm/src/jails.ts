import { randomBytes, randomInt } from 'node:crypto';
import { mkdir, readdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { cgroupDirs, createCgroup, removeCgroup } from './cgroup';
import type { MachineShape } from './driver';
import { Jail, signalGroup } from './jail';
import { exists, isRunning, readIfPresent, readRecords } from './jail-records';

/** A range that neither login accounts nor container managers use. */
const FIRST_UID = 0x7000_0000;

const UID_COUNT = 0x0800_0000;

/** Beyond guest memory: the VMM's heap, translated code, and its drives' host cache. */
const OVERHEAD_MIB = 384;

const MAX_TASKS = 256;

/** Holds a folder for each VM, named by its id, in which the VM's owner may keep files too. */
export const jailsIn = (runDir: string) => join(runDir, 'jails');

const uidsInUse = new Set<number>();

function takeUid(): number {
  for (;;) {
    const uid = FIRST_UID + randomInt(UID_COUNT);
    if (uidsInUse.has(uid)) continue;
    uidsInUse.add(uid);
    return uid;
  }
}

/** The jails of one driver. */
export class Jails {
  private readonly live = new Map<string, Jail>();

  constructor(private readonly runDir: string) {}

  async create(shape: MachineShape): Promise<Jail> {
    const id = randomBytes(8).toString('hex');
    const root = process.getuid?.() === 0;
    const cgroups = root ? cgroupDirs(id) : [];
    const jail = this.enter(id, root ? takeUid() : null, cgroups);
    try {
      await mkdir(jail.dir, { recursive: true, mode: 0o700 });
      await writeFile(join(jail.dir, 'cgroups'), cgroups.join('\n'));
      if (root) {
        const memoryBytes = (shape.memoryMib + OVERHEAD_MIB) * 2 ** 20;
        await createCgroup(id, { memoryBytes, tasks: MAX_TASKS });
      }
    } catch (error) {
      await jail.destroy();
      throw error;
    }
    return jail;
  }

  /** Takes over the jail `id`, whose VMM is the process `pid`. If this rejects, the jail is gone. */
  async adopt<T>(id: string, pid: number, takeOver: (jail: Jail) => Promise<T>): Promise<T> {
    const { leader, cgroups } = await readRecords(join(jailsIn(this.runDir), id));
    const status = await readIfPresent(`/proc/${pid}/status`);
    const uid = process.getuid?.() === 0 ? Number(/^Uid:\s+(\d+)/m.exec(status)?.[1]) : null;
    if (uid !== null) uidsInUse.add(uid);
    const jail = this.enter(id, uid, cgroups);
    try {
      // Its group shows that the id still names the VMM.
      const group = Number(/^NSpgid:\s+(\d+)/m.exec(status)?.[1]);
      if (leader?.pid !== group) throw new Error('the VMM has ended');
      jail.attach(leader);
      return await takeOver(jail);
    } catch (error) {
      if (leader && isRunning(leader)) signalGroup(leader.pid, 'SIGKILL');
      await jail.destroy();
      throw error;
    }
  }

  /** Their users learn of it as of any exit, and destroy them. */
  async killAllBut(ids: Set<string>): Promise<void> {
    const doomed = [...this.live.values()].filter(({ id }) => !ids.has(id));
    await Promise.all(doomed.map((jail) => jail.kill()));
  }

  private enter(id: string, uid: number | null, cgroups: string[]): Jail {
    const dir = join(jailsIn(this.runDir), id);
    const jail = new Jail(id, dir, uid, cgroups, () => {
      if (uid !== null) uidsInUse.delete(uid);
      this.live.delete(id);
    });
    this.live.set(id, jail);
    return jail;
  }
}

/**
 * Ends and removes the jails that a crashed owner left under `runDir`, but those `spared`, and
 * returns how many there were.
 */
export async function reclaimVms(runDir: string, spared = new Set<string>()): Promise<number> {
  const jailsDir = jailsIn(runDir);
  await mkdir(jailsDir, { recursive: true, mode: 0o700 });
  const ids = (await readdir(jailsDir)).filter((id) => !spared.has(id));
  for (const id of ids) {
    const dir = join(jailsDir, id);
    const { leader, cgroups } = await readRecords(dir);
    if (leader && exists(leader)) signalGroup(leader.pid, 'SIGKILL');
    await removeCgroup(cgroups);
    await rm(dir, { recursive: true, force: true, maxRetries: 3 });
  }
  return ids.length;
}
