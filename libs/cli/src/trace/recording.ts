import { randomBytes } from 'node:crypto';
import type { Client, OperationName, Span, Trace } from '@offshoot/sdk';
import { scaled } from '../time-scale';

/** A busy service soon forgets a span, so a long command's start is read while it runs. */
const EARLY_READ_MS = 3000;
const READ_LIMIT_MS = 5000;
/** These repeat for as long as a command or a job runs, and would bury the rest. */
const POLLS: OperationName[] = ['command.read', 'command.resize', 'job.get', 'sandbox.timeout'];

/** Puts the calls of one run of the CLI in one trace. */
export class Recording {
  readonly traceId = randomBytes(16).toString('hex');
  /** How long the guest's command ran, which is between two requests. */
  commandMs?: number;
  private readonly spanId = randomBytes(8).toString('hex');
  private readonly traceparent = `00-${this.traceId}-${this.spanId}-01`;
  private readonly spans = new Map<string, Span>();
  private client?: Client;
  private calls = 0;
  private earlyRead?: NodeJS.Timeout;

  join(client: Client): Client {
    return {
      ...client,
      call: (name, request, options) => {
        if (POLLS.includes(name)) return client.call(name, request, options);
        this.client = client;
        this.calls++;
        return client
          .call(name, request, { traceparent: this.traceparent, ...options })
          .finally(() => this.readSoon());
      },
    };
  }

  /** Undefined if no call was made. */
  async read(): Promise<Trace | undefined> {
    clearTimeout(this.earlyRead);
    this.earlyRead = undefined;
    const { traceId, client } = this;
    if (!client) return undefined;
    const signal = AbortSignal.timeout(scaled(READ_LIMIT_MS));
    const trace = await client
      .call('trace.get', { traceId }, { signal })
      .catch((error: unknown): Trace => {
        if (this.spans.size === 0) throw error;
        // What was read earlier is still worth showing.
        return { traceId, spans: [], cut: 0, incomplete: true };
      });
    for (const span of trace.spans) this.spans.set(span.spanId, span);
    const spans = [...this.spans.values()];
    const requests = spans.filter(({ parentSpanId }) => parentSpanId === this.spanId);
    return { ...trace, spans, incomplete: trace.incomplete || requests.length < this.calls };
  }

  private readSoon(): void {
    // The last read reports what is wrong.
    const read = () => void this.read().catch(() => undefined);
    this.earlyRead ??= setTimeout(read, EARLY_READ_MS).unref();
  }
}

let current: Recording | undefined;

export const startRecording = (): Recording => (current = new Recording());

/** With `--trace`, a client whose calls are recorded. */
export const recorded = (client: Client): Client => current?.join(client) ?? client;

export function recordCommand(durationMs: number): void {
  if (current) current.commandMs = durationMs;
}
