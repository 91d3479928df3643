import { EPISODES_PROTOCOL } from '../machine/agent-protocols';
import type { Machine } from '../machine/machine';
import { cpuMsOf } from '../process-usage';

const ANSWER_MS = 5000;
/** Of one processor. An idle server's own housekeeping stays below these. */
const BUSY_CPU_SHARE = 0.01;
const BUSY_BYTES_PER_SECOND = 10;
/** The VMM's time includes its own, and its guest's kernel's. */
const BUSY_VMM_SHARE = 0.05;

/** What a guest's programs had done up to a moment. */
export interface Reading {
  atMs: number;
  cpuMs: number;
  busyCpuShare: number;
  writtenBytes: number;
  processes: number;
  /** It has a TCP connection to another host, which a pause would break. */
  connected: boolean;
  /** Whether a command would go on with no input, as one that sleeps does. */
  goesOn(commandId: string): boolean;
}

export async function probe({ guest, vm, agentProtocol, host }: Machine): Promise<Reading> {
  if (agentProtocol < EPISODES_PROTOCOL) {
    return {
      atMs: performance.now(),
      cpuMs: await cpuMsOf(vm.pid),
      busyCpuShare: BUSY_VMM_SHARE,
      writtenBytes: 0,
      processes: 0,
      connected: false,
      goesOn: () => true,
    };
  }
  const deadlineMs = ANSWER_MS * host.timeoutScale;
  const { cpuMicros, timed, payload, ...rest } = await guest.call('activity', {}, { deadlineMs });
  return {
    ...rest,
    atMs: performance.now(),
    cpuMs: cpuMicros / 1000,
    busyCpuShare: BUSY_CPU_SHARE,
    goesOn: (commandId) => timed.includes(commandId),
  };
}

/** `followed` are the commands whose output somebody is waiting for. */
export function wasBusy(before: Reading, now: Reading, followed: string[]): boolean {
  const spanMs = now.atMs - before.atMs;
  return (
    now.connected ||
    now.processes !== before.processes ||
    now.cpuMs - before.cpuMs > now.busyCpuShare * spanMs ||
    now.writtenBytes - before.writtenBytes > (BUSY_BYTES_PER_SECOND * spanMs) / 1000 ||
    followed.some((commandId) => now.goesOn(commandId))
  );
}
