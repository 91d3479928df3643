import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { waitFor } from '@offshoot/testing';
import { noteCgroups, removeCgroups } from './cgroups';
import { Daemon, type DaemonSpec } from './daemon';
import type { Disk } from './disk';
import { addressOf, type Network } from './network';
import { allProcesses, descendants, type ProcessInfo } from './processes';
import { signal, textOf, unlessGone } from './shell';

/** It lets go of the other machines' disks. Then, as PID 1, it reaps orphans while it waits. */
const INIT = 'umount "$@"; echo up; sleep infinity & wait';
const NAMESPACES = ['--pid', '--mount', '--net'];

export interface NodeSpec {
  id: string;
  slot: number;
  disk: Disk;
  otherDisks: Disk[];
  network: Network;
  /** Where the cgroups of the run's VMMs are listed. */
  cgroupList: string;
  vmHost(nodeDir: string): DaemonSpec;
}

/** A machine: its own processes, mounts, network and disk, and a vm-host. */
export class Node {
  readonly id: string;
  readonly address: string;
  /** Every cgroup that one of its jails has been seen with. */
  readonly cgroups = new Set<string>();
  vmHost: Daemon;
  /** Until then the scheduler may not know its id. */
  hasJoined = false;
  private init: { pid: number; exited: Promise<unknown> } | undefined;

  constructor(readonly spec: NodeSpec) {
    this.id = spec.id;
    this.address = addressOf(spec.slot);
    this.vmHost = new Daemon(spec.vmHost(this.nodeDir));
  }

  /** A path on its disk, as it can be reached from outside. */
  diskPath(...parts: string[]): string {
    return join(`/proc/${this.init?.pid ?? 0}/root`, this.spec.disk.dir, ...parts);
  }

  /** A path in vm-host's folder. */
  path(...parts: string[]): string {
    return this.diskPath('node', ...parts);
  }

  list(...parts: string[]): string[] {
    return unlessGone(() => readdirSync(this.path(...parts))) ?? [];
  }

  /** All but the machine's own. */
  processes(all = allProcesses()): ProcessInfo[] {
    const roots = [this.init?.pid, this.vmHost.rootPid].filter((pid) => pid !== undefined);
    return descendants(roots, all).filter(
      ({ name, parent }) => name !== 'sleep' || parent !== this.init?.pid,
    );
  }

  /** Those under vm-host's folder. */
  mounts(): string[] {
    return textOf(`/proc/${this.init?.pid ?? 0}/mounts`)
      .split('\n')
      .map((line) => line.split(' ')[1] ?? '')
      .filter((point) => point.startsWith(`${this.nodeDir}/`));
  }

  /** cgroups belong to no namespace, so the run has to know them in order to remove them. */
  noteCgroups(): void {
    const fresh = this.list('run/jails')
      .flatMap((jail) => textOf(this.path('run/jails', jail, 'cgroups')).split('\n'))
      .filter((dir) => dir.startsWith('/sys/fs/cgroup/') && !this.cgroups.has(dir));
    for (const dir of fresh) this.cgroups.add(dir);
    noteCgroups(this.spec.cgroupList, fresh);
  }

  /** Stops vm-host for good, so that every cgroup that it has made is known. */
  halt(): void {
    this.vmHost.suspend();
    this.noteCgroups();
  }

  async boot(): Promise<void> {
    const { disk, network, slot } = this.spec;
    const words = [...NAMESPACES, '--fork', '--kill-child', '--mount-proc', 'sh', '-c', INIT];
    words.push('init', ...this.spec.otherDisks.map(({ dir }) => dir));
    const holder = spawn('unshare', words, { stdio: ['ignore', 'pipe', 'ignore'] });
    const exited = once(holder, 'exit');
    await Promise.race([once(holder.stdout, 'data'), exited]);
    const pid = allProcesses().find(({ parent }) => parent === holder.pid)?.pid;
    if (pid === undefined) throw new Error(`the namespaces of ${this.id} could not be made`);
    this.init = { pid, exited };
    await network.plug(slot, pid);
    await disk.mount(this.enter());
    this.vmHost = new Daemon({ ...this.spec.vmHost(this.nodeDir), enter: this.enter() });
    await this.vmHost.start();
    this.hasJoined = true;
  }

  /** No peer is told, and what was not synced is lost. */
  async cutPower(): Promise<void> {
    const { disk, network, slot } = this.spec;
    const { init } = this;
    if (!init) return;
    await network.unplug(slot);
    this.halt();
    await disk.cutPower(this.enter());
    const stopped = this.vmHost.stop('SIGKILL');
    signal(init.pid, 'SIGKILL');
    await stopped;
    await Promise.race([init.exited, waitFor(() => textOf(`/proc/${init.pid}/stat`) === '')]);
    this.init = undefined;
    await removeCgroups([...this.cgroups]);
  }

  private get nodeDir(): string {
    return join(this.spec.disk.dir, 'node');
  }

  private enter(): string[] {
    return ['nsenter', '--target', `${this.init?.pid}`, ...NAMESPACES];
  }
}
