import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseUsd } from '@offshoot/contracts';
import { Report } from './report';
import { Tariff } from './tariff';

const [MINUTE, HOUR, GIB] = [60_000, 3600_000, 2 ** 30];
const iso = (ms) => new Date(ms).toISOString();
const card = (fromMs = 0, more = {}) => ({
  from: iso(fromMs),
  vcpuHourUsd: '0.006',
  memoryGibHourUsd: '0.006',
  storageGibMonthUsd: '0.02',
  sizes: [],
  ...more,
});

const run = (startMs, endMs, { project = 'p', number = 1, ...more }: any = {}) => ({
  project,
  run: {
    version: 1,
    sandboxId: 's',
    template: 'base',
    nodeId: 'n',
    labels: {},
    vcpus: 1,
    memoryMib: 512,
    ...more,
    run: { number, startedAt: iso(startMs), endedAt: endMs === null ? null : iso(endMs) },
  },
});

function report(
  entries,
  { by = [], cards = [card()], horizon = {}, page = {}, ...selection }: any = {},
) {
  const made = new Report(selection, by, new Tariff(cards), {
    nowMs: 1000 * HOUR,
    handledUntilMs: Infinity,
    lastHeardMs: new Map(),
    eras: [],
    ...horizon,
  });
  for (const entry of entries) made.take(entry);
  return made.finish({ limit: 1e6, ...page });
}
const secondsOf = (entries, horizon) => report(entries, { horizon }).total.runningSeconds;

test('the base size costs $0.009 an hour, and ten minutes exactly $0.0015', () => {
  expect(report([run(0, HOUR)]).total.costUsd).toBe('0.009');
  expect(report([run(777, 777 + 10 * MINUTE)]).total.costUsd).toBe('0.0015');
  expect(report([run(0, 1000)]).total.costUsd).toBe('0.0000025');
});

test('time between runs is free, and storage is priced apart', () => {
  const level = (atMs, bytes) => ({ project: 'p', storage: { version: 1, atMs, bytes } });
  const entries = [run(0, HOUR), run(500 * HOUR, 501 * HOUR, { number: 2 })];
  expect(report([level(730 * HOUR, 0), ...entries, level(0, 2 * GIB)]).total).toEqual({
    runningSeconds: 7200,
    sandboxes: 1,
    storageGibHours: 1460,
    computeUsd: '0.018',
    storageUsd: '0.04',
    costUsd: '0.058',
  });
});

test('a new card prices only the time after it, and a listed size has its own price', () => {
  const cards = [card(), card(HOUR, { sizes: [{ vcpus: 1, memoryMib: 512, hourUsd: '1' }] })];
  expect(report([run(0, 2 * HOUR)], { cards }).total.costUsd).toBe('1.009');
  expect(report([run(0, 2 * HOUR, { vcpus: 2 })], { cards }).total.costUsd).toBe('0.03');
});

test('an open run counts only as far as it is known to have gone', () => {
  const open = [run(10_000, null)];
  expect(secondsOf(open, { nowMs: 70_000 })).toBe(60);
  expect(secondsOf(open, { lastHeardMs: new Map([['n', 15_000]]) })).toBe(5);
  expect(secondsOf(open, { nowMs: 70_000, lastHeardMs: new Map([['other', 0]]) })).toBe(60);
  expect(secondsOf(open, { handledUntilMs: 12_000 })).toBe(2);
  const eras = [
    { beganMs: 0, heardMs: 13_000 },
    { beganMs: 50_000, heardMs: 60_000 },
  ];
  expect(secondsOf(open, { eras })).toBe(3);
});

test('a label is text, even one that every object seems to have', () => {
  const entries = [run(0, HOUR, { labels: { team: '=a' } }), run(0, HOUR, { sandboxId: 't' })];
  const groups = (by) => report(entries, { by: [by] }).rows.map(({ group }) => group[0]);
  expect(groups('label:team')).toEqual(['=a', null]);
  expect(groups('label:constructor')).toEqual([null]);
  expect(report(entries, { labels: { team: '=a' } }).total.sandboxes).toBe(1);
});

const moment = fc.integer({ min: 0, max: 1000 * HOUR });
const price = fc.nat(999_999).map((n) => `0.${n}7`);
/** Clocks are skewed: a run may end before it began. */
const runs = fc
  .array(
    fc.record({
      startMs: fc.integer({ min: HOUR, max: 900 * HOUR }),
      lengthMs: fc.integer({ min: -HOUR, max: 50 * HOUR }),
      project: fc.constantFrom('p', 'q'),
      template: fc.constantFrom('a', 'b'),
      vcpus: fc.integer({ min: 1, max: 32 }),
      memoryMib: fc.integer({ min: 64, max: 9999 }).map((n) => 2 * n),
    }),
    { maxLength: 12 },
  )
  .map((all) =>
    all.map(({ startMs, lengthMs, ...more }, n) =>
      run(startMs, startMs + lengthMs, { ...more, sandboxId: `s${n}` }),
    ),
  );
const cardLists = fc
  .array(fc.record({ fromMs: moment, vcpuHourUsd: price }), { maxLength: 3 })
  .map((all) => all.sort((a, b) => a.fromMs - b.fromMs))
  .map((all) => [card(), ...all.map(({ fromMs, ...prices }) => card(fromMs, prices))]);
const check = (property) => fc.assert(property, { seed: 5, numRuns: 100 });

test('no run bills below zero, and each bills its own length once, whether or not its start was seen', () => {
  check(
    fc.property(runs, fc.boolean(), (entries, withStarts) => {
      const lengthOf = ({ run: { run } }) => Date.parse(run.endedAt) - Date.parse(run.startedAt);
      const starts = entries.map((of) => ({
        ...of,
        run: { ...of.run, run: { ...of.run.run, endedAt: null } },
      }));
      const { total } = report([...(withStarts ? starts : []), ...entries]);
      const ms = entries.reduce((sum, entry) => sum + Math.max(0, lengthOf(entry)), 0);
      expect(total.runningSeconds).toBe(ms / 1000);
      expect(total.costUsd).toMatch(/^\d+(\.\d+)?$/);
      expect(total).toEqual(report([...entries].reverse()).total);
    }),
  );
});

test('rows add up to the total to the picodollar, however they are grouped, cut or paged', () => {
  const groups = fc.subarray(['project', 'sandbox', 'template', 'hour', 'day', 'month'], {
    minLength: 1,
  });
  const cost = ({ costUsd }) => parseUsd(costUsd);
  check(
    fc.property(runs, cardLists, groups, moment, (entries, cards, by, cutMs) => {
      const whole = cost(report(entries, { cards }).total);
      const { rows } = report(entries, { cards, by });
      expect(rows.reduce((sum, row) => sum + cost(row), 0n)).toBe(whole);
      const [before, after] = [{ to: iso(cutMs) }, { from: iso(cutMs) }].map((part) =>
        cost(report(entries, { cards, ...part }).total),
      );
      expect(before + after).toBe(whole);
      const first = report(entries, { cards, by, page: { limit: 3 } });
      const rest = first.next
        ? report(entries, { cards, by, page: { after: first.next } }).rows
        : [];
      expect([...first.rows, ...rest]).toEqual(rows);
    }),
  );
});
