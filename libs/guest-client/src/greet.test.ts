import { expect, onTestFinished, test, vi } from 'vitest';
import { greet } from './greet';

test.each([
  { delaysMs: [50], hellos: 1 },
  { delaysMs: [9000, 50], hellos: 2 },
  { delaysMs: [9000, 3000, 3000, 3000], hellos: 3 },
])('a fake guest that answers after $delaysMs ms is told the time $hellos times', async (of) => {
  vi.useFakeTimers({ toFake: ['performance'] });
  onTestFinished(() => void vi.useRealTimers());
  const told: object[] = [];
  const call = async (_: string, params: object) => {
    vi.advanceTimersByTime(of.delaysMs[told.push(params) - 1]!);
    return { protocol: 3 };
  };
  expect(await greet({ call } as any, { connected: true })).toEqual({ protocol: 3 });
  expect(told).toEqual([{ connected: true }, ...Array(of.hellos - 1).fill({})]);
});
