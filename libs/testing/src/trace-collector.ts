import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';

type Values = Record<string, unknown>;

interface Source {
  service: string;
  resource: Values;
}

export interface CollectedSpan extends Source {
  name: string;
  traceId: string;
  spanId: string;
  parentSpanId?: string;
  startMs: number;
  durationMs: number;
  attributes: Values;
}

export interface CollectedPoint extends Source {
  name: string;
  attributes: Values;
  /** Of a histogram, its count. */
  value: number;
}

interface Attributed {
  attributes?: { key: string; value: Values }[];
}

type OtlpSpan = Attributed &
  Pick<CollectedSpan, 'name' | 'traceId' | 'spanId' | 'parentSpanId'> &
  Record<'startTimeUnixNano' | 'endTimeUnixNano', string>;

type OtlpMetric = { name: string } & Partial<
  Record<
    'sum' | 'gauge' | 'histogram',
    { dataPoints: (Attributed & Partial<Record<'count' | 'asDouble' | 'asInt', number>>)[] }
  >
>;

interface OtlpExport {
  resourceSpans?: { resource: Attributed; scopeSpans: { spans: OtlpSpan[] }[] }[];
  resourceMetrics?: { resource: Attributed; scopeMetrics: { metrics: OtlpMetric[] }[] }[];
}

export interface TraceCollector {
  /** The setting that sends a stack's spans and metrics here. */
  env: Record<string, string>;
  /** The spans of one trace that have arrived so far, in order of start. */
  trace(traceId: string): CollectedSpan[];
  /** The points of one metric, from the latest export of each process. */
  metric(name: string): CollectedPoint[];
  close(): void;
}

const valuesOf = ({ attributes = [] }: Attributed): Values =>
  Object.fromEntries(attributes.map(({ key, value }) => [key, Object.values(value)[0]]));

function sourceOf(attributed: Attributed): Source {
  const resource = valuesOf(attributed);
  return { service: String(resource['service.name']), resource };
}

function toSpan(source: Source, span: OtlpSpan): CollectedSpan {
  const { name, traceId, spanId, parentSpanId, startTimeUnixNano, endTimeUnixNano } = span;
  return {
    ...source,
    name,
    traceId,
    spanId,
    parentSpanId,
    startMs: Number(startTimeUnixNano) / 1e6,
    durationMs: Number(BigInt(endTimeUnixNano) - BigInt(startTimeUnixNano)) / 1e6,
    attributes: valuesOf(span),
  };
}

const toPoints = (source: Source, { name, sum, gauge, histogram }: OtlpMetric): CollectedPoint[] =>
  ((sum ?? gauge ?? histogram)?.dataPoints ?? []).map((point) => ({
    ...source,
    name,
    attributes: valuesOf(point),
    value: Number(point.count ?? point.asDouble ?? point.asInt),
  }));

/** Receives OTLP traces and metrics as JSON over HTTP, on loopback. */
export async function startTraceCollector(): Promise<TraceCollector> {
  const spans: CollectedSpan[] = [];
  const points = new Map<string, CollectedPoint[]>();
  function take({ resourceSpans = [], resourceMetrics = [] }: OtlpExport): void {
    for (const { resource, scopeSpans } of resourceSpans) {
      const source = sourceOf(resource);
      spans.push(...scopeSpans.flatMap((scope) => scope.spans).map((each) => toSpan(source, each)));
    }
    for (const { resource, scopeMetrics } of resourceMetrics) {
      const source = sourceOf(resource);
      const metrics = scopeMetrics.flatMap((scope) => scope.metrics);
      points.set(
        JSON.stringify(source),
        metrics.flatMap((each) => toPoints(source, each)),
      );
    }
  }
  const server = createServer((request, response) => {
    json(request).then(
      (body) => {
        take(body as OtlpExport);
        response.setHeader('content-type', 'application/json').end('{}');
      },
      () => response.destroy(),
    );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { port } = server.address() as AddressInfo;
  return {
    env: { OTEL_EXPORTER_OTLP_ENDPOINT: `http://127.0.0.1:${port}` },
    trace: (traceId) =>
      spans.filter((span) => span.traceId === traceId).sort((a, b) => a.startMs - b.startMs),
    metric: (name) => [...points.values()].flat().filter((point) => point.name === name),
    close: () => server.close().closeAllConnections(),
  };
}
