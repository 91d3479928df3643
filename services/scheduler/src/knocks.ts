import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import { hasCode, vmHostCalls } from '@offshoot/contracts';
import { detached } from '@offshoot/telemetry';

interface Knock {
  answered: Promise<boolean>;
  /** The same, but undefined if the node takes long. */
  promptly: Promise<boolean | undefined>;
}

/**
 * Asks a node for a sign of life before a start is sent there. A start that gets no answer binds its
 * sandbox to the node for a whole lease, and heartbeats show a death only seconds later.
 */
export class Knocks {
  private readonly open = new Map<string, Knock>();
  private readonly missed = new Set<string>();

  constructor(
    private readonly bus: Bus,
    private readonly patienceMs: number,
  ) {}

  /** Whether the node left the last knock unanswered. */
  wasMissed(nodeId: string): boolean {
    return this.missed.has(nodeId);
  }

  /** Those who knock at one node at once share the answer. Neither promise rejects. */
  knock(nodeId: string): Knock {
    const knock = this.open.get(nodeId) ?? detached(() => this.send(nodeId));
    this.open.set(nodeId, knock);
    return knock;
  }

  private send(nodeId: string): Knock {
    const answered = this.bus
      .call(vmHostCalls.locate, {}, nodeId)
      .then(
        () => true,
        (error: unknown) => !hasCode(error, 'unavailable'),
      )
      .finally(() => this.open.delete(nodeId));
    const promptly = Promise.race([answered, sleep(this.patienceMs, undefined, { ref: false })]);
    for (const outcome of [promptly, answered]) {
      void outcome.then((heard) => this.missed[heard ? 'delete' : 'add'](nodeId));
    }
    return { answered, promptly };
  }
}
