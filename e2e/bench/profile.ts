import { randomBytes } from 'node:crypto';
import { waitFor, type CollectedSpan, type TraceCollector } from '@offshoot/testing';
import type { Parts } from './chart';
import { median, p99 } from './measure';

const STAGE = 'offshoot.pool.stage';
const STAGES = {
  warm: 'hits on a warm guest',
  built: 'hits on a built machine',
  empty: 'misses that had an empty VMM',
  none: 'misses that had nothing',
};

export type Stage = keyof typeof STAGES;

/** Traces the calls of one benchmark, to say where their time went. */
export class Profile {
  private readonly traceIds: string[] = [];

  constructor(private readonly traces: TraceCollector) {}

  /** The options of one more call. */
  next(): { traceparent: string } {
    const traceId = randomBytes(16).toString('hex');
    this.traceIds.push(traceId);
    return { traceparent: `00-${traceId}-${randomBytes(8).toString('hex')}-01` };
  }

  /** How long the span of this name took in the latest call. */
  async latest(name: string): Promise<number> {
    return (await this.awaitSpan((span) => span.name === name)).durationMs;
  }

  /** What the pool had ready for the latest call. */
  async latestStage(): Promise<Stage> {
    return (await this.awaitSpan((span) => STAGE in span.attributes)).attributes[STAGE] as Stage;
  }

  /** The median of each named step. */
  describe(names: string[]): string {
    return `steps: ${names.map((name) => `${name} ${this.msOf(name).toFixed(1)}`).join(', ')} ms`;
  }

  /** A line for each kind of hit and miss, with the times of their calls at the gateway. */
  async pool(): Promise<string[]> {
    await this.latestStage();
    await this.awaitSpan(({ name }) => name.startsWith('gateway.'));
    const starts = this.traceIds.flatMap((id) => {
      const spans = this.traces.trace(id);
      const ms = spans.find(({ name }) => name.startsWith('gateway.'))?.durationMs;
      return ms === undefined
        ? []
        : spans.map(({ attributes }) => ({ stage: attributes[STAGE], ms }));
    });
    return Object.entries(STAGES).flatMap(([stage, words]) => {
      const ms = starts.filter((each) => each.stage === stage).map((each) => each.ms);
      const times = `median ${median(ms).toFixed(1)}, p99 ${p99(ms).toFixed(1)} ms at the gateway`;
      return ms.length > 0 ? [`pool: ${ms.length} ${words}: ${times}`] : [];
    });
  }

  /** Divides the `totalMs` of a typical start, by the medians of its spans. */
  parts(totalMs: number, operation: string, guestSpan = 'guest hello'): Parts {
    const scheduler = this.msOf(`scheduler.${operation}`);
    const [node, guest] = [this.msOf('vm-host.start'), this.msOf(guestSpan)];
    const vmm = guestSpan === 'guest hello' ? this.msOf('restore guest') : 0;
    return {
      doors: totalMs - scheduler,
      scheduler: scheduler - node,
      node: node - vmm - guest,
      vmm,
      guest,
    };
  }

  private msOf(name: string): number {
    const spans = this.traceIds.flatMap((id) => this.traces.trace(id));
    return median(spans.filter((span) => span.name === name).map((span) => span.durationMs));
  }

  private awaitSpan(isWanted: (span: CollectedSpan) => boolean): Promise<CollectedSpan> {
    return waitFor(() => this.traces.trace(this.traceIds.at(-1) ?? '').find(isWanted) ?? false);
  }
}
