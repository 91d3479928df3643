import { spawn, type ChildProcess } from 'node:child_process';
import { constants, openSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { Socket } from 'node:net';
import { join } from 'node:path';
import { limitCgroupCpu, removeCgroup } from './cgroup';
import type { VmExit } from './driver';
import { isRunning, type Leader } from './jail-records';
import { LogTail } from './log-tail';

const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

/**
 * The process records itself and joins its cgroup before it becomes the VMM, so there is no
 * moment at which a crash of ours leaves a VMM that `reclaimVms` cannot find.
 *
 * Its output goes to a FIFO, which a later owner can open too. It holds both ends, so with no reader
 * its writes neither fail nor take more than the pipe's buffer. It waits until we have the FIFO open,
 * or its last words could be lost.
 */
const ENTER = `set -e
read -r stat </proc/$$/stat; read -r boot </proc/sys/kernel/random/boot_id
printf '%s\\n%s\\n' "$boot" "$stat" >"$1/process"; log=$1/log; shift
while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done
mkfifo -m 600 "$log"; exec 9<>"$log"; echo; read -r _
shift; exec "$@" </dev/null >&9 2>&9 9>&-`;

/** What one VMM process is confined to: a folder and, under root, a uid and a cgroup. */
export class Jail {
  readonly log = new LogTail();
  /** Resolves when the launched process has ended. Never rejects. */
  readonly exited: Promise<VmExit>;
  /** When the process was last known to be stopped, by `performance.now()`. Infinity while it is. */
  haltedUntilMs = -Infinity;
  private reportExit: (how: string) => void = () => undefined;
  /** Of the process group, until its leader has ended. */
  private pid: number | undefined;
  private readonly streams: ({ destroy(): void } | null | undefined)[] = [];
  private destroying: Promise<void> | undefined;

  constructor(
    readonly id: string,
    /** Holds our records, so a driver shows the VMM only a folder below it. */
    readonly dir: string,
    /** Null without root: the VMM then runs as this user. */
    readonly uid: number | null,
    private readonly cgroups: string[],
    private readonly onRemoved: () => void,
  ) {
    this.exited = new Promise((resolve) => {
      this.reportExit = (how) => {
        // One turn of the loop lets the process's last words arrive.
        setImmediate(() => {
          const said = this.log.toString();
          resolve({ cause: `the VMM ${how}${said ? `; its last output: ${said}` : ''}` });
        });
      };
    });
  }

  /**
   * Runs `argv` in the cgroup and in a process group of its own, with an empty environment. Its
   * output goes to `log`. It also gets `sockets` connected sockets, from descriptor 3 up.
   */
  launch(argv: string[], sockets = 0): ChildProcess {
    if (this.destroying) throw new Error('the jail has been destroyed');
    const child = spawn(
      '/bin/sh',
      ['-c', ENTER, 'jail', this.dir, ...this.cgroups, '--', ...argv],
      {
        detached: true,
        env: { PATH: SYSTEM_PATH },
        stdio: Array<'pipe'>(3 + sockets).fill('pipe'),
      },
    );
    this.pid = child.pid;
    this.streams.push(...child.stdio);
    this.log.follow(child.stderr);
    // These break only when the process ends, which is reported on its own.
    for (const stream of [child.stdin, child.stdout]) stream.on('error', () => undefined);
    child.stdout.once('data', () => {
      try {
        this.followLog();
        child.stdin.end('\n');
      } catch (error) {
        this.signal('SIGKILL');
        this.reportExit(`did not start: ${(error as Error).message}`);
      }
    });
    child.once('error', (error) => this.reportExit(`did not start: ${error.message}`));
    child.once('exit', (code, signal) => {
      // Nothing of the group may outlive its leader, whose id is free from now on.
      this.signal('SIGKILL');
      this.pid = undefined;
      this.reportExit(signal ? `was killed by ${signal}` : `exited with code ${code}`);
    });
    return child;
  }

  /** Takes over the process that an earlier owner launched. The end of its log tells of its own. */
  attach(leader: Leader): void {
    const log = this.followLog();
    // Only now: a FIFO that has no writer when it is opened never reports an end.
    if (!isRunning(leader)) throw new Error('the VMM has ended');
    this.pid = leader.pid;
    log.once('close', () => {
      if (isRunning(leader)) this.signal('SIGKILL');
      this.pid = undefined;
      this.reportExit('ended');
    });
  }

  limitCpu(percent: number | null): Promise<void> {
    return limitCgroupCpu(this.cgroups, percent);
  }

  halt(): void {
    this.haltedUntilMs = Infinity;
    this.signal('SIGSTOP');
  }

  thaw(): void {
    this.haltedUntilMs = performance.now();
    this.signal('SIGCONT');
  }

  async kill(): Promise<void> {
    if (this.pid === undefined) return;
    this.signal('SIGKILL');
    await this.exited;
  }

  /** Kills the process group, and removes the cgroup and the folder. Safe to repeat. */
  destroy(): Promise<void> {
    return (this.destroying ??= this.tearDown());
  }

  private signal(signal: NodeJS.Signals): void {
    if (this.pid !== undefined) signalGroup(this.pid, signal);
  }

  private followLog(): Socket {
    const fd = openSync(join(this.dir, 'log'), constants.O_RDONLY | constants.O_NONBLOCK);
    const log = new Socket({ fd, readable: true, writable: false });
    this.streams.push(log);
    this.log.follow(log);
    return log;
  }

  private async tearDown(): Promise<void> {
    await this.kill();
    for (const stream of this.streams) stream?.destroy();
    await removeCgroup(this.cgroups);
    await rm(this.dir, { recursive: true, force: true, maxRetries: 3 });

    this.onRemoved();
  }
}

export function signalGroup(pid: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-pid, signal);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}
