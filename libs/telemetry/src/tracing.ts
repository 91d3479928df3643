import {
  context,
  propagation,
  ROOT_CONTEXT,
  SpanKind,
  SpanStatusCode,
  trace,
  type Attributes,
} from '@opentelemetry/api';
import { resourceFromAttributes } from '@opentelemetry/resources';
import { BatchSpanProcessor, NodeTracerProvider } from '@opentelemetry/sdk-trace-node';

export { SpanKind };

const tracer = trace.getTracer('offshoot');

/**
 * Starts tracing, and returns the function that flushes it. Spans are sent by OTLP over HTTP when
 * the standard `OTEL_EXPORTER_OTLP_*` settings name an endpoint, and nowhere otherwise.
 */
export async function startTracing(service: string): Promise<() => Promise<void>> {
  const { OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT } = process.env;
  const spanProcessors = [];
  if (OTEL_EXPORTER_OTLP_ENDPOINT || OTEL_EXPORTER_OTLP_TRACES_ENDPOINT) {
    const { OTLPTraceExporter } = await import('@opentelemetry/exporter-trace-otlp-http');
    spanProcessors.push(
      new BatchSpanProcessor(new OTLPTraceExporter(), { scheduledDelayMillis: 1000 }),
    );
  }
  const resource = resourceFromAttributes({
    'service.name': service,
    'service.namespace': 'offshoot',
    'process.pid': process.pid,
  });
  const provider = new NodeTracerProvider({ resource, spanProcessors });
  provider.register();
  return () => provider.shutdown();
}

export interface SpanOptions {
  attributes?: Attributes;
  kind?: SpanKind;
  /** A caller's `traceparent`, to take the place of the current span. A malformed one starts a new trace. */
  parent?: string;
}

/** Runs one step in a span of its own, which records a failure. */
export function inSpan<T>(
  name: string,
  work: () => Promise<T>,
  { attributes, kind, parent }: SpanOptions = {},
): Promise<T> {
  const within =
    parent === undefined
      ? context.active()
      : propagation.extract(ROOT_CONTEXT, { traceparent: parent });
  return tracer.startActiveSpan(name, { attributes, kind }, within, async (span) => {
    try {
      return await work();
    } catch (error) {
      span.setStatus({ code: SpanStatusCode.ERROR, message: (error as Error).message });
      throw error;
    } finally {
      span.end();
    }
  });
}

/** Adds to the current span what its step has found out. */
export const annotate = (attributes: Attributes): void =>
  void trace.getActiveSpan()?.setAttributes(attributes);

/** The header that makes another process's spans children of the current one. */
export function currentTraceparent(): string | undefined {
  const carrier: { traceparent?: string } = {};
  propagation.inject(context.active(), carrier);
  return carrier.traceparent;
}

/** Starts work that outlives the current request, outside that request's trace. */
export const detached = <T>(work: () => T): T => context.with(ROOT_CONTEXT, work);
