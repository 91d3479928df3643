import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';

export interface CollectedSpan {
  service: string;
  name: string;
  traceId: string;
  spanId: string;
  parentSpanId?: string;
  startMs: number;
  durationMs: number;
}

interface OtlpTraces {
  resourceSpans: {
    resource: { attributes: { key: string; value: { stringValue?: string } }[] };
    scopeSpans: {
      spans: (Omit<CollectedSpan, 'service' | 'startMs' | 'durationMs'> &
        Record<'startTimeUnixNano' | 'endTimeUnixNano', string>)[];
    }[];
  }[];
}

export interface TraceCollector {
  /** The setting that sends a stack's spans here. */
  env: Record<string, string>;
  /** The spans of one trace that have arrived so far, in order of start. */
  trace(traceId: string): CollectedSpan[];
  close(): void;
}

function flatten({ resourceSpans }: OtlpTraces): CollectedSpan[] {
  return resourceSpans.flatMap(({ resource, scopeSpans }) => {
    const service = resource.attributes.find(({ key }) => key === 'service.name')?.value
      .stringValue;
    return scopeSpans
      .flatMap(({ spans }) => spans)
      .map(({ name, traceId, spanId, parentSpanId, startTimeUnixNano, endTimeUnixNano }) => ({
        ...{ service: service ?? '', name, traceId, spanId, parentSpanId },
        startMs: Number(startTimeUnixNano) / 1e6,
        durationMs: Number(BigInt(endTimeUnixNano) - BigInt(startTimeUnixNano)) / 1e6,
      }));
  });
}

/** Receives OTLP traces as JSON over HTTP, on loopback. */
export async function startTraceCollector(): Promise<TraceCollector> {
  const spans: CollectedSpan[] = [];
  const server = createServer((request, response) => {
    json(request).then(
      (body) => {
        spans.push(...flatten(body as OtlpTraces));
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
    close: () => server.close().closeAllConnections(),
  };
}
