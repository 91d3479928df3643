import { fakeSandbox } from '@offshoot/testing';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { applyChange, type Change } from './change';
import { newRecord, sandboxRecord } from './record';
import { changeToMatch } from './settler';

const second = (n: number) => new Date(n * 1000);
const born = newRecord(fakeSandbox({ timeoutMs: 10_000 }), null, second(0));

function replay(...changes: Change[]) {
  let record = born;
  const events = changes.flatMap((change, n) => {
    const next = applyChange(record, change, second(n + 1));
    record = sandboxRecord.parse(next.record);
    return next.event ?? [];
  });
  return { record, events };
}

test('a failed pause announces nothing, and moves neither the run nor the deadline', () => {
  const { record, events } = replay(
    { state: 'running' },
    { state: 'pausing' },
    { state: 'running' },
  );
  expect(events.map(({ type }) => type)).toEqual(['running']);
  expect(record.run).toEqual(events[0]!.run);
  expect(record.sandbox.deadline).toBe(second(11).toISOString());
});

test('a resume and a new timeout count from now', () => {
  const resumed = replay({ state: 'running' }, { state: 'paused' }, { state: 'running' });
  expect(resumed.record.sandbox.deadline).toBe(second(13).toISOString());
  const extended = replay({ state: 'running' }, { timeoutMs: 60_000, restartTimeout: true });
  expect(extended.record.sandbox.deadline).toBe(second(62).toISOString());
});

test('a resume’s timeout applies if it succeeds, and only then', () => {
  const resuming = { timeoutMs: null, rewinds: true };
  const resume: Change = { state: 'resuming', notes: { resuming } };
  const succeeded = replay(resume, { state: 'running' }).record;
  expect(succeeded).toMatchObject({
    sandbox: { timeoutMs: null, deadline: null },
    rewoundAt: second(2).toISOString(),
  });
  const failed = replay(resume, { state: 'paused' }, { state: 'running' }).record;
  expect(failed).toMatchObject({ sandbox: { timeoutMs: 10_000 }, rewoundAt: null });
});

test('every run that begins ends once, and never before it began, whatever a node’s clock says', () => {
  const change = fc.record({
    state: fc.constantFrom('running', 'pausing', 'paused', 'resuming', 'lost', 'deleting'),
    stoppedAt: fc.option(
      fc.nat(40).map((n) => second(n).toISOString()),
      { nil: undefined },
    ),
  });
  const property = fc.property(fc.array(change, { maxLength: 30 }), (changes) => {
    const { events } = replay(...changes, { state: 'deleted' });
    const runs = events.flatMap(({ run }) => run ?? []);
    const ended = runs.filter(({ endedAt }) => endedAt !== null);
    expect(runs).toEqual(ended.flatMap((run) => [{ ...run, endedAt: null }, run]));
    expect(ended.filter(({ startedAt, endedAt }) => endedAt! < startedAt)).toEqual([]);
    expect(new Set(ended.map(({ number }) => number)).size).toBe(ended.length);
  });
  fc.assert(property, { seed: 1 });
});

test.each([
  ['starting', null, 'running', 'running'],
  ['starting', null, 'gone', 'deleted'],
  ['running', null, 'running', undefined],
  ['running', null, 'paused', 'paused'],
  ['running', null, 'gone', 'lost'],
  ['pausing', null, 'running', 'running'],
  ['pausing', null, 'gone', 'lost'],
  ['resuming', null, 'gone', 'paused'],
  ['resuming', 'it was lost before', 'gone', 'lost'],
  ['lost', 'silence', 'running', 'running'],
  ['lost', 'silence', 'paused', 'paused'],
  ['lost', 'silence', 'gone', undefined],
] as const)('%s (%s), when its node says %s, becomes %s', (state, cause, said, expected) => {
  const status: any = { state: said, snapshotId: 's', cause: 'c', at: null };
  const resuming = state === 'resuming' ? { timeoutMs: null, rewinds: cause !== null } : null;
  const record = { ...born, resuming, sandbox: fakeSandbox({ state, cause }) };
  expect(changeToMatch(record, status)?.state).toBe(expected);
});
