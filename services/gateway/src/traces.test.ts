import { expect, test } from 'vitest';
import type { Bus } from '@offshoot/bus';
import type { KeptSpan } from '@offshoot/contracts';
import { Traces } from './traces';

const TRACE_ID = 'ab'.repeat(16);

const span = (spanId: string, parentSpanId: string, more: Partial<KeptSpan> = {}): KeptSpan => ({
  spanId,
  parentSpanId,
  name: spanId,
  service: 'scheduler',
  nodeId: null,
  startMs: 0,
  durationMs: 1,
  ended: true,
  attributes: {},
  error: null,
  project: null,
  serves: true,
  callsAnswered: 0,
  ...more,
});

/** A fake bus, whose broadcasts get these spans in turn, each from a process of its own. */
function get(project: string, ...rounds: KeptSpan[][]) {
  const broadcast = async () => rounds.shift()!.map((each) => ({ spans: [each], cut: 0 }));
  return new Traces({ broadcast } as unknown as Bus, 1).get(project, TRACE_ID);
}

const idsOf = ({ spans }: { spans: { spanId: string }[] }) => spans.map(({ spanId }) => spanId);
const request = span('request', 'caller', { project: 'a', callsAnswered: 1 });
const served = span('served', 'request');

test('two projects that use one trace id each see only their own requests', async () => {
  const theirs = [span('theirs', 'served', { project: 'b' }), span('below', 'theirs')];
  const all = [request, served, ...theirs];
  expect(idsOf(await get('a', all))).toEqual(['request', 'served']);
  expect(idsOf(await get('b', all))).toEqual(['theirs', 'below']);
  await expect(get('c', all, all)).rejects.toMatchObject({ code: 'not_found' });
});

test('a span whose ancestors are forgotten is withheld, and the trace says so', async () => {
  const all = [request, served, span('orphan', 'forgotten')];
  const trace = await get('a', all, all);
  expect([idsOf(trace), trace.incomplete]).toEqual([['request', 'served'], true]);
});

test('a process that answered a call is waited for, and missed if it stays silent', async () => {
  const late = await get('a', [request], [served]);
  expect([idsOf(late), late.incomplete]).toEqual([['request', 'served'], false]);
  expect(await get('a', [request], [request])).toMatchObject({ incomplete: true });
});

test('a huge trace keeps its start, fits a message, and counts the rest', async () => {
  const attributes = { 'offshoot.note': '語'.repeat(300) };
  const steps = Array.from({ length: 5000 }, (_, at) =>
    span(`${at}`, 'request', { startMs: 5000 - at, attributes }),
  );
  const trace = await get('a', [...steps, request]);
  expect(Buffer.byteLength(JSON.stringify(trace))).toBeLessThan(2 ** 20);
  expect(idsOf(trace).slice(0, 2)).toEqual(['request', '4999']);
  expect(trace.spans.length + trace.cut).toBe(5001);
});
