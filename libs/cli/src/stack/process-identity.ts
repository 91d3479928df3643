import { readdirSync, readFileSync } from 'node:fs';

/** Names one process for good: pids are reused, but not within one clock tick of one boot. */
export interface ProcessIdentity {
  pid: number;
  startTicks: number;
  bootId: string;
}

export const bootId = () => readFileSync('/proc/sys/kernel/random/boot_id', 'utf8').trim();

function readStat(pid: number) {
  let stat: string;
  try {
    stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
  } catch {
    // There is no such process.
    return null;
  }
  // The name before these fields may hold spaces and brackets.
  const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
  // A first thread shows as a zombie while the others still hold the process's files and ports.
  const ended = /[ZX]/.test(fields[0] ?? '') && Number(fields[17]) <= 1;
  return ended ? null : { group: Number(fields[2]), startTicks: Number(fields[19]) };
}

/** Null if the process has ended, even if nobody has reaped it. */
export function identify(pid: number): ProcessIdentity | null {
  const stat = readStat(pid);
  return stat && { pid, startTicks: stat.startTicks, bootId: bootId() };
}

export function isAlive(identity: ProcessIdentity): boolean {
  const now = identify(identity.pid);
  return now?.startTicks === identity.startTicks && now.bootId === identity.bootId;
}

/** Signals the process if it is still the same one. */
export function signalProcess(identity: ProcessIdentity, signal: NodeJS.Signals): void {
  try {
    if (isAlive(identity)) process.kill(identity.pid, signal);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}

/** The live members of a process group. Call it only for a leader that was alive just now. */
export function groupMembers(leader: ProcessIdentity): ProcessIdentity[] {
  return readdirSync('/proc')
    .filter((name) => /^\d+$/.test(name) && readStat(Number(name))?.group === leader.pid)
    .flatMap((name) => identify(Number(name)) ?? []);
}
