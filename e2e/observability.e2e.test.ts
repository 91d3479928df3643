import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import type { Trace } from '@offshoot/sdk';
import {
  startStack,
  startTraceCollector,
  waitFor,
  type Stack,
  type TraceCollector,
} from '@offshoot/testing';

const SERVICES = ['gateway', 'image-cache', 'metering', 'scheduler', 'snapshot-store', 'vm-host'];
/** A booting guest's own reads belong to no request. */
const isNotCache = (service: string) => service !== 'image-cache';
const TOKEN = 'only-for-the-scraper';

let stack: Stack;
let collector: TraceCollector;
/** The stack's first sandbox, which every test looks back on. */
let first: Awaited<ReturnType<typeof offshoot>>;

async function offshoot(...words: string[]) {
  const program = [join(checkoutRoot(), 'bin/offshoot.js'), ...words];
  const child = spawn(process.execPath, program, { env: stack.env });
  child.stdin.end();
  const closed = once(child, 'close');
  const [stdout, stderr, [code]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    closed,
  ]);
  return { stdout, stderr, code, traceId: /^trace (\w{32}):/m.exec(stderr)?.[1] ?? '' };
}

const servicesOf = (items: { service: string }[]) =>
  [...new Set(items.map(({ service }) => service))].sort();

const scrape = (url: string, token?: string) =>
  fetch(`${url}/metrics`, { headers: token ? { authorization: `Bearer ${token}` } : {} });

beforeAll(async () => {
  collector = await startTraceCollector();
  stack = await startStack({
    env: { ...collector.env, OTEL_METRIC_EXPORT_INTERVAL: '1000', OFFSHOOT_METRICS_TOKEN: TOKEN },
  });
  first = await offshoot('run', 'base', '--trace', '--', 'sh', '-c', 'echo out; exit 3');
});
afterAll(async () => {
  await stack?.stop();
  collector?.close();
});

test("run --trace draws a first start on stderr, and leaves the command's results alone", () => {
  expect(first).toMatchObject({ stdout: 'out\n', code: 3 });
  for (const row of [
    /^sandbox\.create +gateway +[\d.]+ m?s ━+$/m,
    /^ +place +scheduler /m,
    /cache\.misses=[1-9]/,
    /^ +restore guest +vm-host /m,
    /^ +guest hello +vm-host /m,
    /^ +command\.start @node-1 +vm-host /m,
    /^ +record deleted +scheduler /m,
    /^The command ran for \d/m,
  ]) {
    expect(first.stderr).toMatch(row);
  }
  expect(first.stderr).not.toMatch(/missing|did not fit/);
  expect(first.stderr.split('\n').filter((line) => line.length > 80)).toEqual([]);
});

test('a collector gets the same spans that trace.get gathers', async () => {
  const { traceId } = first;
  await waitFor(async () => {
    const { spans } = await stack.client.call('trace.get', { traceId });
    const idsOf = (all: { spanId: string }[]) => all.map(({ spanId }) => spanId).sort();
    expect(idsOf(collector.trace(traceId))).toEqual(idsOf(spans.filter(({ ended }) => ended)));
    expect(servicesOf(spans)).toEqual(expect.arrayContaining(SERVICES.filter(isNotCache)));
  });
  const trace = JSON.parse(await stack.cli('trace', traceId, '--json')) as Trace;
  expect(trace).toMatchObject({ traceId, cut: 0, incomplete: false });
});

test('a failed run has a trace too, and a wrong id is refused', async () => {
  const failed = await offshoot('exec', 'nope', '--trace', '--', 'true');
  expect(failed).toMatchObject({ stdout: '', code: 125 });
  expect(failed.stderr).toMatch(/! failed: not_found: .*nope/);
  expect(await stack.cli('trace', failed.traceId)).toMatch(/^command\.start +gateway /m);
  await expect(stack.cli('trace', '0'.repeat(32))).rejects.toThrow(/there is no trace/);
  await expect(stack.cli('trace', 'nope')).rejects.toThrow(/32 lower-case hex digits/);
});

test('metrics arrive by OTLP from all six services, each under its own instance', async () => {
  await waitFor(() => {
    const memory = collector.metric('process.resident_memory.bytes');
    expect(servicesOf(memory)).toEqual(SERVICES);
    const instances = memory.map(({ resource }) => resource['service.instance.id']);
    expect(new Set(instances).size).toBe(SERVICES.length);
    expect(instances).toContain('node-1');
    expect(collector.metric('offshoot.request.seconds')).toContainEqual(
      expect.objectContaining({
        attributes: { operation: 'gateway.sandbox.create', code: 'ok' },
        value: 1,
      }),
    );
  });
});

test('every service gives its metrics to the token, and they hold no id or text of a caller', async () => {
  const { OFFSHOOT_URL: gateway, OFFSHOOT_API_KEY: apiKey } = stack.variables;
  const headers = { authorization: `Bearer ${apiKey}` };
  await fetch(`${gateway}/v1/sandbox/list`, { method: 'POST' });
  await fetch(`${gateway}/v1/surprise/surprise`, { method: 'POST', headers });
  await fetch(`${gateway}/surprise`);

  let all = '';
  for (const service of SERVICES) {
    const { url } = await stack.ready(service === 'vm-host' ? 'vm-host-1' : service);
    expect((await scrape(url)).status).toBe(401);
    expect((await scrape(url, apiKey)).status).toBe(401);
    const page = await (await scrape(url, TOKEN)).text();
    for (const name of ['process_cpu_seconds_total', 'nodejs_event_loop_delay_seconds_count']) {
      expect(page).toContain(`\n${name}{service_name="${service}",service_instance_id=`);
    }
    all += page;
  }
  for (const series of [
    'offshoot_request_seconds_count{operation="gateway.sandbox.list",code="unauthenticated"',
    'offshoot_request_seconds_count{operation="gateway.unknown",code="not_found"',
    'offshoot_request_seconds_count{operation="scheduler.heartbeat",code="ok"',
    'offshoot_step_seconds_bucket{step="restore guest",outcome="ok"',
    'offshoot_scheduler_placements_total{',
    'offshoot_store_snapshots{state="stored"',
    'offshoot_image_cache_chunks_total{result="miss"',
    'offshoot_node_cache_chunks_total{result="miss"',
    'offshoot_metering_running_seconds_total{',
    'offshoot_events_pending{service_name="metering"',
    'offshoot_http_responses_total{route="POST /v1/:resource/:verb",status="200"',
  ]) {
    expect(all).toContain(series);
  }
  expect(all).not.toContain('surprise');
  expect(all).not.toContain(/sandbox\.id=(\w+)/.exec(first.stderr)![1]);
});

test('store status and store collect show what the object store has', async () => {
  expect(await stack.cli('store', 'status')).toMatch(
    /^snapshots +0 stored.*^last round +none yet/ms,
  );
  const { lastRound, blocked } = JSON.parse(await stack.cli('store', 'collect', '--json'));
  expect([lastRound.deleted.count, blocked]).toEqual([0, []]);
  expect(await stack.cli('store', 'status')).toContain(lastRound.at);
});

test("with no collector, a cold start's trace shows what the node had to fetch", async () => {
  const steps = () => collector.metric('offshoot.step.seconds').map(({ attributes }) => attributes);
  await waitFor(() => expect(steps()).toContainEqual({ step: 'share boot', outcome: 'ok' }));
  await stack.down();
  await rm(join(stack.home, 'nodes/node-1/cache'), { recursive: true });
  delete stack.env.OTEL_EXPORTER_OTLP_ENDPOINT;
  stack.env.OTEL_TRACES_SAMPLER = 'always_off';
  await stack.up();

  const { stdout, stderr, code } = await offshoot('create', 'base', '--trace');
  expect([stdout, code]).toEqual([expect.stringMatching(/^\w+\n$/), 0]);
  expect(stderr).toMatch(/cache\.hits=\d+\s.*cache\.misses=[1-9].*fetched_bytes=[\d.]+ MiB/s);
  expect(stderr).toMatch(/ place .* read +image-cache /s);
  expect(stderr).toMatch(/restore guest.*guest hello/s);
});
