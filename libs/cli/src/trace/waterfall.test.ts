import fc from 'fast-check';
import { expect, test } from 'vitest';
import type { Span, Trace } from '@offshoot/sdk';
import { waterfall } from './waterfall';

/** The id is a path, which names the parent. */
const span = (id: string, startMs: number, durationMs: number, more: Partial<Span> = {}): Span => ({
  spanId: id,
  parentSpanId: id.slice(0, Math.max(0, id.lastIndexOf('/'))) || 'caller',
  name: id.split('/').at(-1)!,
  service: 'gateway',
  nodeId: null,
  startMs: 1.7e12 + startMs,
  durationMs,
  ended: true,
  attributes: {},
  error: null,
  ...more,
});

const traceOf = (spans: Span[], more: Partial<Trace> = {}): Trace => ({
  traceId: 'ab'.repeat(16),
  spans,
  cut: 0,
  incomplete: false,
  ...more,
});

test('draws each request on its own scale, with facts, errors and what is missing', () => {
  const node = { service: 'vm-host', nodeId: 'node-1' };
  const error = { code: 'no_space', message: 'the disk is full' };
  const attributes = { 'offshoot.cache.hits': 3, 'offshoot.cache.fetched_bytes': 5 * 2 ** 20 };
  const spans = [
    span('pause', 60_000, 4, { error }),
    span('pause/capture', 60_002, 2, { ...node, error }),
    span('create', 0, 220, { name: 'gateway.create' }),
    span('create/start', 110, 110, { ...node, attributes }),
    span('create/start/hello', 165, 55, node),
    span('create/start/upload', 200, 1500, { ...node, ended: false }),
  ];
  expect(waterfall(traceOf(spans, { cut: 7, incomplete: true })).join('\n')).toMatchInlineSnapshot(`
    "trace abababababababababababababababab: 60.00 s

    request at +0.0 ms
    create                           gateway          220 ms ━━━━━━━━━━━━━━━━━━━━━━
      start @node-1                  vm-host          110 ms            ━━━━━━━━━━━
        · cache.hits=3 cache.fetched_bytes=5.0 MiB
        hello                        vm-host           55 ms                 ╺━━━━━
        upload                       vm-host          1.50 s                     ━━>
          · (still running)

    request at +60.00 s
    pause                            gateway          4.0 ms ━━━━━━━━━━━━━━━━━━━━━━
      ! failed: no_space
      capture @node-1                vm-host          2.0 ms            ━━━━━━━━━━━
        ! failed: no_space: the disk is full

    The last 7 spans did not fit the reply.
    Some spans are missing: a service forgot them, or is away."
  `);
});

test('many siblings of one name show as the slowest, but a failure is never hidden', () => {
  const children = [5, 9, 7, 6, 1].map((ms, at) => span(`fork/${at}`, at, ms, { name: 'start' }));
  const failed = span('fork/4/hello', 4, 1, { error: { code: 'internal', message: 'no answer' } });
  const lines = waterfall(traceOf([span('fork', 0, 10), ...children, failed]));
  expect(lines.slice(4).map((line) => line.replace(/ +gateway +(\S+).*/, ' $1').trim())).toEqual([
    'start 9.0',
    '· (the slowest of 4)',
    'start 1.0',
    'hello 1.0',
    '! failed: internal: no answer',
  ]);
});

test('any text and any times fit the screen, and hold nothing that a terminal obeys', () => {
  const unit = fc.constantFrom(...'a \n\r\t\x1b\x07\x9b\u202e\u2028é');
  const text = fc.string({ unit, maxLength: 300, size: 'max' });
  const ms = fc.double({ min: 0, max: 1e7, noNaN: true });
  const parts = fc.tuple(fc.nat(14), ms, ms, text, text, text);
  fc.assert(
    fc.property(fc.array(parts), fc.integer({ min: 60, max: 200 }), (all, columns) => {
      const spans = all.map(([depth, startMs, durationMs, name, key, value]) =>
        span(`a${'/a'.repeat(depth)}`, startMs, durationMs, {
          name,
          service: key,
          nodeId: value,
          attributes: { [key]: value },
          error: { code: key, message: value },
        }),
      );
      for (const line of waterfall(traceOf(spans, { cut: 1, incomplete: true }), columns)) {
        expect(line.length).toBeLessThanOrEqual(columns);
        expect(line).not.toMatch(/[\p{Cc}\u202e\u2028]|NaN/u);
      }
    }),
    { seed: 7 },
  );
});
