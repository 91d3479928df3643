import type { Bus } from '@offshoot/bus';
import { schedulerCalls, silenceOf } from '@offshoot/contracts';
import { detached } from '@offshoot/telemetry';

const SILENCE_CHECK_MS = 2000;

/** The nodes that the scheduler no longer hears. */
export class SilentNodes {
  private silent: { askedMs: number; ids: Promise<Set<string>> } | undefined;

  constructor(private readonly bus: Pick<Bus, 'call'>) {}

  /** Stops waiting for an answer once the scheduler says that the node is down. */
  unlessSilent<T>(nodeId: string, answer: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const check = async () => {
        if ((await this.ask()).has(nodeId)) reject(silenceOf(nodeId));
      };
      const checks = setInterval(() => void check(), SILENCE_CHECK_MS);
      void answer.then(resolve, reject).finally(() => clearInterval(checks));
    });
  }

  /** All the requests that wait share one question. If the scheduler cannot say, they wait on. */
  private ask(): Promise<Set<string>> {
    const askedMs = performance.now();
    if (!this.silent || askedMs - this.silent.askedMs >= SILENCE_CHECK_MS) {
      const ids = detached(() => this.bus.call(schedulerCalls.nodes, {})).then(
        (nodes) => new Set(nodes.filter((node) => node.silentSince).map((node) => node.id)),
        () => new Set<string>(),
      );
      this.silent = { askedMs, ids };
    }
    return this.silent.ids;
  }
}
