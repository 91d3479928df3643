import * as z from 'zod';
import { count, token } from '../fields';
import { reads } from './operation';

/** Leaves room in a message of 1 MiB. */
const MAX_SPAN_BYTES = 768 * 1024;

export const traceId = z.string().regex(/^[0-9a-f]{32}$/, 'must be 32 lower-case hex digits');

export const span = z.object({
  spanId: z.string(),
  /** That of a request names the caller's own span, if it sent a `traceparent`. */
  parentSpanId: z.string().nullable(),
  name: z.string(),
  service: z.string(),
  nodeId: token.nullable(),
  /** Unix time, by the clock of the service's machine. */
  startMs: z.number(),
  /** So far, if it has not ended. */
  durationMs: z.number(),
  ended: z.boolean(),
  attributes: z.record(z.string(), z.union([z.string(), z.number(), z.boolean()])),
  error: z.object({ code: z.string(), message: z.string() }).nullable(),
});
export type Span = z.infer<typeof span>;

export const trace = z.object({
  traceId,
  /** In order of start. */
  spans: z.array(span),
  /** How many of the latest spans did not fit the reply. */
  cut: count,
  /** True if a process that took part has forgotten its spans, or did not answer. */
  incomplete: z.boolean(),
});
export type Trace = z.infer<typeof trace>;

/** The earliest spans that fit one message, and the number of the others. */
export function fitSpans<T extends Span>(all: T[]): { spans: T[]; cut: number } {
  const sorted = [...all].sort((a, b) => a.startMs - b.startMs);
  const encoder = new TextEncoder();
  let bytes = 0;
  const end = sorted.findIndex(
    (each) => (bytes += encoder.encode(JSON.stringify(each)).length + 1) > MAX_SPAN_BYTES,
  );
  const spans = end < 0 ? sorted : sorted.slice(0, end);
  return { spans, cut: all.length - spans.length };
}

export const traceApi = {
  'trace.get': reads('gateway', z.strictObject({ traceId }), trace),
};
