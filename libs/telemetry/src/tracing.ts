import { OffshootError } from '@offshoot/contracts';
import {
  context,
  createContextKey,
  propagation,
  ROOT_CONTEXT,
  SpanKind,
  SpanStatusCode,
  trace,
  type Attributes,
} from '@opentelemetry/api';
import { durations } from './metrics';
import { keep, MAX_TEXT_LENGTH, type SpanRecord } from './recent-spans';

export { SpanKind };

const RECORD = createContextKey('offshoot.span');
const tracer = trace.getTracer('offshoot');
const requests = durations('offshoot.request.seconds', 'Requests served, by operation and code');
const steps = durations('offshoot.step.seconds', 'Steps of work, by name and outcome');

export interface SpanOptions {
  attributes?: Attributes;
  /** `SERVER` is measured as a request, and any other as a step. */
  kind?: SpanKind;
  /** A caller's `traceparent`, to take the place of the current span. A malformed one starts a new trace. */
  parent?: string;
  /** For a public request: the project that may read this span and those below it. */
  project?: string;
}

let active = 0;
export const activeRequests = (): number => active;

const currentRecord = () => context.active().getValue(RECORD) as SpanRecord | undefined;

/** Runs one step in a span of its own, and measures it. `name` is a label, so it must hold no id. */
export async function inSpan<T>(
  name: string,
  work: () => Promise<T>,
  { attributes, kind, parent, project }: SpanOptions = {},
): Promise<T> {
  const within =
    parent === undefined
      ? context.active()
      : propagation.extract(ROOT_CONTEXT, { traceparent: parent });
  const span = tracer.startSpan(name, { attributes, kind }, within);
  if (project !== undefined) span.setAttribute('offshoot.project', project);
  const { traceId, spanId } = span.spanContext();
  const record: SpanRecord = {
    traceId,
    spanId,
    parentSpanId: trace.getSpanContext(within)?.spanId ?? null,
    name,
    startMs: performance.now(),
    endMs: undefined,
    attributes,
    error: null,
    project,
    serves: kind === SpanKind.SERVER,
    callsAnswered: 0,
  };
  keep(record);
  active += Number(record.serves);
  try {
    return await context.with(trace.setSpan(within, span).setValue(RECORD, record), work);
  } catch (thrown) {
    // A collector is the operator's, and gets the cause. The record is for the caller.
    const { code, message } = OffshootError.from(thrown);
    record.error = { code, message: message.slice(0, MAX_TEXT_LENGTH) };
    span.setAttribute('error.type', code);
    span.setStatus({ code: SpanStatusCode.ERROR, message: (thrown as Error | null)?.message });
    throw thrown;
  } finally {
    span.end();
    active -= Number(record.serves);
    record.endMs = performance.now();
    const elapsedMs = record.endMs - record.startMs;
    if (record.serves) countRequest(name, record.error?.code ?? 'ok', elapsedMs);
    else steps.record(elapsedMs, { step: name, outcome: record.error ? 'failed' : 'ok' });
  }
}

/** Counts a request that has no span. */
export const countRequest = (operation: string, code: string, elapsedMs: number): void =>
  requests.record(elapsedMs, { operation, code });

/** Serves a request that belongs to no trace, such as a heartbeat, and only measures it. */
export async function untraced<T>(operation: string, work: () => Promise<T>): Promise<T> {
  const startMs = performance.now();
  let code = 'ok';
  try {
    return await work();
  } catch (thrown) {
    ({ code } = OffshootError.from(thrown));
    throw thrown;
  } finally {
    countRequest(operation, code, performance.now() - startMs);
  }
}

/**
 * Adds to the current span what its step has found out. Names that start with `offshoot.` are
 * shown to the project that made the request.
 */
export function annotate(attributes: Attributes): void {
  trace.getActiveSpan()?.setAttributes(attributes);
  const record = currentRecord();
  if (record) record.attributes = { ...record.attributes, ...attributes };
}

/** Notes that another process holds a child of the current span, so that its absence shows. */
export function callAnswered(): void {
  const record = currentRecord();
  if (record) record.callsAnswered++;
}

/** The header that makes another process's spans children of the current one. */
export function currentTraceparent(): string | undefined {
  const carrier: { traceparent?: string } = {};
  propagation.inject(context.active(), carrier);
  return carrier.traceparent;
}

export const currentTraceId = (): string | undefined =>
  trace.getActiveSpan()?.spanContext().traceId;

/** Starts work that outlives the current request, outside that request's trace. */
export const detached = <T>(work: () => T): T => context.with(ROOT_CONTEXT, work);
