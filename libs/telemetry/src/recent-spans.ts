import { fitSpans, type KeptSpan } from '@offshoot/contracts';
import type { Attributes } from '@opentelemetry/api';

export const SPANS_KEPT = 10_000;
export const MAX_TEXT_LENGTH = 300;
const PUBLIC_PREFIX = 'offshoot.';

/** A span as this process remembers it, sampled or not, from the moment it starts. */
export interface SpanRecord extends Pick<KeptSpan, 'spanId' | 'parentSpanId' | 'name' | 'error'> {
  traceId: string;
  /** By `performance.now()`. */
  startMs: number;
  endMs: number | undefined;
  attributes: Attributes | undefined;
  project: string | undefined;
  serves: boolean;
  callsAnswered: number;
}

const ring: SpanRecord[] = [];
let next = 0;

/** Every step pays for this, so all other work is left to the rare reader. */
export function keep(record: SpanRecord): void {
  ring[next] = record;
  next = (next + 1) % SPANS_KEPT;
}

/** The Unix time of `performance.now()`'s zero. `Date.now()` is coarser, but follows a set clock. */
function originMs(): number {
  const coarse = Date.now() - performance.now();
  return Math.abs(coarse - performance.timeOrigin) < 2 ? performance.timeOrigin : coarse;
}

function publicAttributes(attributes: Attributes = {}): KeptSpan['attributes'] {
  const shown: KeptSpan['attributes'] = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!name.startsWith(PUBLIC_PREFIX) || value === undefined) continue;
    const isPlain = typeof value === 'boolean' || Number.isFinite(value);
    shown[name] = isPlain ? (value as boolean | number) : String(value).slice(0, MAX_TEXT_LENGTH);
  }
  return shown;
}

/** What this process still has of a trace, cut to fit a message. */
export function recentSpans(traceId: string, source: Pick<KeptSpan, 'service' | 'nodeId'>) {
  const [nowMs, zeroMs] = [performance.now(), originMs()];
  const toMicrosecond = (ms: number) => Math.round(ms * 1000) / 1000;
  const spans = ring
    .filter((record) => record.traceId === traceId)
    .map((record): KeptSpan => ({
      ...source,
      spanId: record.spanId,
      parentSpanId: record.parentSpanId,
      name: record.name,
      startMs: toMicrosecond(zeroMs + record.startMs),
      durationMs: toMicrosecond((record.endMs ?? nowMs) - record.startMs),
      ended: record.endMs !== undefined,
      attributes: publicAttributes(record.attributes),
      error: record.error,
      project: record.project ?? null,
      serves: record.serves,
      callsAnswered: record.callsAnswered,
    }));
  return fitSpans(spans);
}
