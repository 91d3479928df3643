import { randomBytes } from 'node:crypto';
import { waitFor, type TraceCollector } from '@offshoot/testing';
import { median } from './measure';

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
    const spans = () => this.traces.trace(this.traceIds.at(-1) ?? '');
    return (await waitFor(() => spans().find((span) => span.name === name) ?? false)).durationMs;
  }

  /** The median of each named step. */
  describe(names: string[]): string {
    const spans = this.traceIds.flatMap((id) => this.traces.trace(id));
    const msOf = (name: string) =>
      median(spans.filter((span) => span.name === name).map((span) => span.durationMs));
    return `steps: ${names.map((name) => `${name} ${msOf(name).toFixed(1)}`).join(', ')} ms`;
  }
}
