import { spawn, type ChildProcess } from 'node:child_process';
import { randomBytes, randomInt } from 'node:crypto';
import { constants } from 'node:fs';
import { mkdir, open, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { cgroupDirs, createCgroup, removeCgroup } from './cgroup';
import type { MachineShape, VmExit } from './driver';
import { LogTail } from './log-tail';

/** A range that neither login accounts nor container managers use. */
const FIRST_UID = 0x7000_0000;
const UID_COUNT = 0x0800_0000;
/** Beyond guest memory: the VMM's heap, translated code, and its drives' host cache. */
const OVERHEAD_MIB = 384;
const MAX_TASKS = 256;
const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

/**
 * The process records itself and joins its cgroup before it becomes the VMM, so there is no
 * moment at which a crash of ours leaves a VMM that `reclaimVms` cannot find.
 */
const ENTER = `set -e
read -r stat </proc/$$/stat; read -r boot </proc/sys/kernel/random/boot_id
printf '%s\\n%s\\n' "$boot" "$stat" >"$1/process"; shift
while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done
shift; exec "$@"`;

const jailsIn = (runDir: string) => join(runDir, 'jails');
const uidsInUse = new Set<number>();

function takeUid(): number {
  for (;;) {
    const uid = FIRST_UID + randomInt(UID_COUNT);
    if (uidsInUse.has(uid)) continue;
    uidsInUse.add(uid);
    return uid;
  }
}

/** What one VMM process is confined to: a folder and, under root, a uid and a cgroup. */
export class Jail {
  readonly log = new LogTail();
  /** Resolves when the launched process has ended. Never rejects. */
  readonly exited: Promise<VmExit>;
  private reportExit: (exit: VmExit) => void = () => undefined;
  private child: ChildProcess | undefined;
  private destroying: Promise<void> | undefined;

  private constructor(
    readonly id: string,
    /** Holds our records, so a driver shows the VMM only a folder below it. */
    readonly dir: string,
    /** Null without root: the VMM then runs as this user. */
    readonly uid: number | null,
    private readonly cgroups: string[],
  ) {
    this.exited = new Promise((resolve) => (this.reportExit = resolve));
  }

  static async create(runDir: string, shape: MachineShape): Promise<Jail> {
    const id = randomBytes(8).toString('hex');
    const root = process.getuid?.() === 0;
    const jail = new Jail(
      id,
      join(jailsIn(runDir), id),
      root ? takeUid() : null,
      root ? cgroupDirs(id) : [],
    );
    try {
      await mkdir(jail.dir, { recursive: true, mode: 0o700 });
      await writeFile(join(jail.dir, 'cgroups'), jail.cgroups.join('\n'));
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

  /**
   * Runs `argv` in the cgroup and in a process group of its own, with an empty environment. Its
   * output goes to `log`. It also gets `sockets` connected sockets, from descriptor 3 up.
   */
  launch(argv: string[], sockets = 0): ChildProcess {
    const child = spawn(
      '/bin/sh',
      ['-c', ENTER, 'jail', this.dir, ...this.cgroups, '--', ...argv],
      {
        detached: true,
        env: { PATH: SYSTEM_PATH },
        stdio: ['ignore', 'pipe', 'pipe', ...Array<'pipe'>(sockets).fill('pipe')],
      },
    );
    this.child = child;
    for (const stream of [child.stdout, child.stderr]) if (stream) this.log.follow(stream);
    child.once('error', (error) =>
      this.reportExit({ cause: `it did not start: ${error.message}` }),
    );
    child.once('exit', (code, signal) => {
      // One turn of the loop lets the process's last words arrive.
      setImmediate(() => {
        const how = signal ? `was killed by ${signal}` : `exited with code ${code}`;
        const said = this.log.toString();
        this.reportExit({ cause: `the VMM ${how}${said ? `; its last output: ${said}` : ''}` });
      });
    });
    return child;
  }

  /** Kills the process group, and removes the cgroup and the folder. Safe to repeat. */
  destroy(): Promise<void> {
    return (this.destroying ??= this.tearDown());
  }

  private async tearDown(): Promise<void> {
    const { child } = this;
    if (child?.pid !== undefined) {
      killGroup(child.pid);
      await this.exited;
      for (const stream of child.stdio) stream?.destroy();
    }
    await removeCgroup(this.cgroups);
    await rm(this.dir, { recursive: true, force: true, maxRetries: 3 });
    if (this.uid !== null) uidsInUse.delete(this.uid);
  }
}

function killGroup(pid: number): void {
  try {
    process.kill(-pid, 'SIGKILL');
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}

/** Reads a file that a VMM wrote. The VMM may be hostile, so links and huge files are refused. */
export async function readJailFile(path: string, maxBytes: number): Promise<Buffer> {
  const file = await open(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    const stats = await file.stat();
    if (!stats.isFile() || stats.size > maxBytes) {
      throw new Error(`the VMM's output is not a regular file of at most ${maxBytes} bytes`);
    }
    const { buffer, bytesRead } = await file.read(Buffer.alloc(stats.size), 0, stats.size, 0);
    return buffer.subarray(0, bytesRead);
  } finally {
    await file.close();
  }
}

/** A jail that a crash cut short may lack any of its records, and a process may be gone. */
const readIfPresent = (path: string) => readFile(path, 'utf8').catch(() => '');
const startTime = (stat: string) => stat.slice(stat.lastIndexOf(')')).split(' ')[20];

/** Ends and removes every jail that a crashed owner left under `runDir`, and returns how many there were. */
export async function reclaimVms(runDir: string): Promise<number> {
  const jailsDir = jailsIn(runDir);
  await mkdir(jailsDir, { recursive: true, mode: 0o700 });
  const bootId = (await readFile('/proc/sys/kernel/random/boot_id', 'utf8')).trim();
  const ids = await readdir(jailsDir);
  for (const id of ids) {
    const dir = join(jailsDir, id);
    const [boot, stat = ''] = (await readIfPresent(join(dir, 'process'))).split('\n');
    const pid = Number.parseInt(stat, 10);
    // Process ids are reused, so the boot and the start time must match too.
    if (boot === bootId && pid > 1) {
      const current = await readIfPresent(`/proc/${pid}/stat`);
      if (current && startTime(current) === startTime(stat)) killGroup(pid);
    }
    await removeCgroup((await readIfPresent(join(dir, 'cgroups'))).split('\n').filter(Boolean));
    await rm(dir, { recursive: true, force: true, maxRetries: 3 });
  }
  return ids.length;
}
