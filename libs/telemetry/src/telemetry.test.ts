import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { OffshootError } from '@offshoot/contracts';
import type { Logger } from './logger';
import { gauge } from './metrics';
import { recentSpans, SPANS_KEPT } from './recent-spans';
import { isExported, telemetrySettings } from './settings';
import { startTelemetry, type Telemetry } from './start';
import { annotate, currentTraceparent, inSpan, SpanKind, untraced } from './tracing';

// One process's telemetry, with sampling off and a collector that never answers.
const collector = createServer(() => undefined);
const warn = vi.fn();
let telemetry: Telemetry;

beforeAll(async () => {
  await once(collector.listen(0, '127.0.0.1'), 'listening');
  const { port } = collector.address() as AddressInfo;
  vi.stubEnv('OTEL_EXPORTER_OTLP_ENDPOINT', `http://127.0.0.1:${port}`);
  vi.stubEnv('OTEL_EXPORTER_OTLP_TIMEOUT', '3600000');
  vi.stubEnv('OTEL_TRACES_SAMPLER', 'always_off');
  const identity = { service: 'test', instanceId: 'one', nodeId: null };
  const log = { warn } as unknown as Logger;
  telemetry = await startTelemetry(identity, telemetrySettings.parse(process.env), log);
});
afterAll(() => collector.close().closeAllConnections());

const spansOf = (traceId: string) => recentSpans(traceId, { service: 'test', nodeId: null }).spans;
const currentTraceId = () => currentTraceparent()!.split('-')[1]!;

async function samples(name: string): Promise<string[]> {
  const lines = (await telemetry.scrape()).split('\n');
  return lines
    .filter((line) => line.startsWith(`${name}{`))
    .map((line) => line.slice(name.length).replace(/,?service_name="test",[^}]*"one"/, ''));
}

test('requests and steps are measured, though no trace is sampled', async () => {
  const refuse = () => Promise.reject(new OffshootError('not_found', 'no such sandbox'));
  const served = inSpan('get', () => inSpan('look up', refuse), { kind: SpanKind.SERVER });
  await expect(served).rejects.toThrow('no such sandbox');
  await untraced('heartbeat', async () => undefined);
  expect(await samples('offshoot_request_seconds_count')).toEqual([
    '{operation="get",code="not_found"} 1',
    '{operation="heartbeat",code="ok"} 1',
  ]);
  expect(await samples('offshoot_step_seconds_count')).toEqual([
    '{step="look up",outcome="failed"} 1',
  ]);
});

test('a span is kept from its start, without what a caller must not see', async () => {
  await inSpan('outer', async () => {
    annotate({ 'offshoot.cache.hits': 2, 'server.address': 'internal.example' });
    await inSpan('inner', () => Promise.reject(new Error('/secret/path'))).catch(() => undefined);
    const [outer, inner] = spansOf(currentTraceId());
    expect(outer).toMatchObject({ name: 'outer', ended: false, parentSpanId: null });
    expect(outer!.attributes).toEqual({ 'offshoot.cache.hits': 2 });
    expect(inner).toMatchObject({ parentSpanId: outer!.spanId, error: { code: 'internal' } });
    expect(JSON.stringify(inner)).not.toContain('secret');
  });
});

test('only the latest spans are kept', async () => {
  const traceId = await inSpan('old', async () => currentTraceId());
  for (let made = 1; made < SPANS_KEPT; made++) await inSpan('new', async () => undefined);
  expect(spansOf(traceId)).toHaveLength(1);
  await inSpan('new', async () => undefined);
  expect(spansOf(traceId)).toEqual([]);
});

test('a gauge shows only what was just read, and one that fails spoils no other', async () => {
  const read = vi.fn();
  gauge('nodes', 'Nodes', read);
  read.mockResolvedValue([[2, { state: 'down' }]]);
  expect(await samples('nodes')).toEqual(['{state="down"} 2']);
  read.mockResolvedValue([[3, { state: 'ready' }]]);
  expect(await samples('nodes')).toEqual(['{state="ready"} 3']);
  read.mockRejectedValue(new Error('Redis is away'));
  expect(await samples('nodes')).toEqual([]);
  read.mockReturnValueOnce(new Promise(() => undefined));
  expect(await samples('process_resident_memory_bytes')).toHaveLength(1);
  expect(await samples('nodejs_heap_young_bytes')).toHaveLength(1);
});

test('a stop does not wait for a silent collector', async () => {
  await telemetry.stop();
  expect(warn).toHaveBeenCalledWith('the last traces and metrics were not sent');
});

const endpoint = { OTEL_EXPORTER_OTLP_ENDPOINT: 'http://127.0.0.1:1' };

test.each([
  [{ OTEL_EXPORTER_OTLP_PROTOCOL: 'grpc' }, false, false],
  [endpoint, true, true],
  [{ OTEL_EXPORTER_OTLP_METRICS_ENDPOINT: 'http://127.0.0.1:1/metrics' }, false, true],
  [{ ...endpoint, OTEL_METRICS_EXPORTER: 'none' }, true, false],
  [{ ...endpoint, OTEL_SDK_DISABLED: 'TRUE' }, false, false],
])('%j exports traces: %s, and metrics: %s', (env, traces, metrics) => {
  const settings = telemetrySettings.parse(env);
  expect(isExported(settings, 'TRACES')).toBe(traces);
  expect(isExported(settings, 'METRICS')).toBe(metrics);
});

test.each([
  ['OTEL_EXPORTER_OTLP_PROTOCOL', 'grpc'],
  ['OTEL_EXPORTER_OTLP_ENDPOINT', 'collector:4318'],
  ['OTEL_TRACES_EXPORTER', 'zipkin'],
  ['OTEL_METRIC_EXPORT_INTERVAL', '10s'],
])('%s=%s is refused by name', (name, value) => {
  const { error } = telemetrySettings.safeParse({ ...endpoint, [name]: value });
  expect(error?.issues.map(({ path }) => path)).toEqual([[name]]);
});
