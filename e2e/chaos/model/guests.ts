import type { Sandbox } from '@offshoot/sdk';
import { Violation } from './violation';

/** A VMM process that holds a sandbox, as the kernel shows it. */
export interface Guest {
  pid: number;
  nodeId: string;
  sandboxId: string;
  frozen: boolean;
}

const awake = (guests: Guest[]) => guests.filter(({ frozen }) => !frozen);

/**
 * Finds sandboxes with two guests awake. One look at many processes is not atomic, so a pair counts
 * only if a second look finds both still awake: then each was awake while the other was.
 */
export function doubleRuns(look: () => Guest[]): Violation[] {
  const twins = (guests: Guest[]) =>
    guests.filter((a) => guests.some((b) => a.pid !== b.pid && a.sandboxId === b.sandboxId));
  const suspects = new Set(twins(awake(look())).map(({ pid }) => pid));
  if (suspects.size === 0) return [];
  const proven = twins(awake(look()).filter(({ pid }) => suspects.has(pid)));
  return [...new Set(proven.map(({ sandboxId }) => sandboxId))].map((id) => {
    const nodes = proven.filter(({ sandboxId }) => sandboxId === id).map(({ nodeId }) => nodeId);
    return new Violation('double-run', `${id} runs on ${nodes.join(' and on ')}`);
  });
}

/** Where the records and the processes disagree, or a record is not at rest. */
export function untruths(records: Sandbox[], guests: Guest[]): string[] {
  const ofRecords = records.flatMap(({ id, state, nodeId, sequence }) => {
    const runs = awake(guests).some((guest) => guest.sandboxId === id && guest.nodeId === nodeId);
    const atRest = state === 'running' ? runs : (state === 'paused' || state === 'lost') && !runs;
    return atRest ? [] : [`${id} is ${state} at ${sequence}, with ${runs ? 'a' : 'no'} live guest`];
  });
  const strays = awake(guests)
    .filter((g) => !records.some(({ id, nodeId }) => id === g.sandboxId && nodeId === g.nodeId))
    .map(({ sandboxId, nodeId }) => `${sandboxId} runs on ${nodeId}, and no record says so`);
  return [...ofRecords, ...strays];
}

/** Records may lag behind a fault. This finds the untruths that last. */
export class Patience {
  private since = new Map<string, number>();

  constructor(private readonly limitMs: number) {}

  overdue(current: string[], nowMs: number): Violation[] {
    this.since = new Map(current.map((each) => [each, this.since.get(each) ?? nowMs]));
    return [...this.since]
      .filter(([, sinceMs]) => nowMs - sinceMs > this.limitMs)
      .map(([each]) => new Violation('false-record', `for ${this.limitMs / 1000} s, ${each}`));
  }
}
