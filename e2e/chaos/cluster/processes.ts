import { readdirSync } from 'node:fs';
import { textOf } from './shell';

/** PF_EXITING and PF_SIGNALED. */
const ENDING_FLAGS = 0x404;
const PENDING_KILL = 0x100;

export interface ProcessInfo {
  pid: number;
  parent: number;
  name: string;
  state: string;
  /** It has been killed, which wakes even a stopped process, but runs none of its code again. */
  isDying: boolean;
  /** In clock ticks since boot. It is the same in every PID namespace. */
  startTime: string;
}

export function parseStat(stat: string): ProcessInfo | undefined {
  const [, pid, name = '', rest = ''] = /^(\d+) \((.*)\) (.*)/s.exec(stat) ?? [];
  const [state = '', parent, ...more] = rest.split(' ');
  if (pid === undefined || state === 'Z' || state === 'X') return undefined;
  const isDying = (Number(more[4]) & ENDING_FLAGS) + (Number(more[26]) & PENDING_KILL) > 0;
  return {
    pid: Number(pid),
    parent: Number(parent),
    name,
    state,
    isDying,
    startTime: more[17] ?? '',
  };
}

/** The run has a PID namespace of its own, so these are its processes and no others. */
export function allProcesses(): ProcessInfo[] {
  return readdirSync('/proc')
    .filter((entry) => /^\d+$/.test(entry))
    .flatMap((pid) => parseStat(textOf(`/proc/${pid}/stat`)) ?? []);
}

export function descendants(roots: number[], all = allProcesses()): ProcessInfo[] {
  const children = all.filter(({ parent }) => roots.includes(parent));
  if (children.length === 0) return [];
  const pids = children.map(({ pid }) => pid);
  return [...children, ...descendants(pids, all)];
}

export const isVmm = ({ name }: ProcessInfo) => /^(qemu|firecracker)/.test(name);
