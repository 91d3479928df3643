import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { NodeLease } from './node-lease';

const LEASE_MS = 10_000;
const pass = (ms = 0) => vi.advanceTimersByTimeAsync(ms);

/** A lease over a fake warden and fake guests. `inheritedMs` is what is left of an earlier one. */
async function setUp(inheritedMs = 0) {
  const fakeWarden = {
    untilMs: inheritedMs && Date.now() + inheritedMs,
    renew: vi.fn(async (untilMs: number | null) => {
      fakeWarden.untilMs = untilMs ?? fakeWarden.untilMs;
    }),
  };
  const state = { running: false };
  const fakeGuests = {
    halt: vi.fn(() => void (state.running = false)),
    thaw: () => void (state.running = true),
    confirm: vi.fn(() => Promise.resolve()),
  };
  const lease = new NodeLease(fakeWarden, createLogger('test', 'fatal'), 1, () => Date.now());
  lease.enforce(fakeGuests);
  await pass();
  const answer = async (sentMs = Date.now()) => {
    lease.renewed(sentMs + LEASE_MS);
    await pass();
  };
  return { lease, fakeWarden, fakeGuests, state, answer };
}

/** Holds up the next call until the returned function is called. */
function stall(mock: ReturnType<typeof vi.fn<any>>) {
  let goOn!: () => void;
  const real = mock.getMockImplementation()!;
  const opened = new Promise<void>((resolve) => (goOn = resolve));
  mock.mockImplementationOnce((...args: unknown[]) => opened.then(() => real(...args)));
  return () => (goOn(), pass());
}

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

test('the lease counts from when a heartbeat was sent, and a lapse voids every pledge', async () => {
  const { lease, state, answer } = await setUp();
  expect(() => lease.pledge()).toThrow('lapsed');
  await answer(Date.now() - 4000);
  const check = lease.pledge();
  await pass(5999);
  expect(state.running).toBe(true);
  await pass(1);
  expect(state.running).toBe(false);
  await answer();
  expect(state.running).toBe(true);
  expect(check).toThrow(expect.objectContaining({ code: 'unavailable', retryable: true }));
});

test('an inherited lease goes on without a freeze, and its guests are confirmed', async () => {
  const { fakeGuests, state, answer } = await setUp(3000);
  expect(state.running).toBe(true);
  await answer();
  await pass(5000);
  expect(fakeGuests.confirm).toHaveBeenCalledOnce();
  expect(fakeGuests.halt).not.toHaveBeenCalled();
});

test('after a lapse the warden gets no new time before the guests are confirmed', async () => {
  const { fakeWarden, fakeGuests, state, answer } = await setUp();
  fakeGuests.confirm.mockRejectedValueOnce(new Error('the scheduler is away'));
  await answer();
  expect([state.running, fakeWarden.untilMs]).toEqual([false, 0]);
  await pass(1000);
  expect(state.running).toBe(true);
});

test('a confirmation from before another gap in the heartbeats thaws nothing', async () => {
  const { fakeGuests, state, answer } = await setUp();
  const [answerFirst, answerSecond] = [stall(fakeGuests.confirm), stall(fakeGuests.confirm)];
  await answer();
  await pass(LEASE_MS);
  await answer();
  await answerFirst();
  expect(state.running).toBe(false);
  await answerSecond();
  expect(state.running).toBe(true);
});

test('a renewal that reaches the warden too late is a lapse', async () => {
  const { fakeWarden, fakeGuests, state, answer } = await setUp(3000);
  const deliver = stall(fakeWarden.renew);
  await answer();
  // As after a stop of the process: the clock has moved, and no timer has run yet.
  vi.setSystemTime(Date.now() + 3000);
  const confirmAgain = stall(fakeGuests.confirm);
  await deliver();
  await pass(1000);
  expect(state.running).toBe(false);
  await confirmAgain();
  expect(state.running).toBe(true);
});
