import { expect, test, vi } from 'vitest';
import { allEnded } from './all-ended';
import { InFlight } from './in-flight';

test('twins share one attempt, and a failure is not kept', async () => {
  const flights = new InFlight<string>();
  const attempt = vi.fn().mockRejectedValueOnce(new Error('first')).mockResolvedValue('later');
  const outcomes = await Promise.allSettled(
    ['a', 'a', 'b'].map((key) => flights.share(key, attempt)),
  );
  expect(outcomes.map(({ status }) => status)).toEqual(['rejected', 'rejected', 'fulfilled']);
  expect([attempt.mock.calls.length, flights.size]).toEqual([2, 0]);
  expect(await flights.share('a', attempt)).toBe('later');
});

test('a failure among several waits for the others', async () => {
  let hasEnded = false;
  const slow = new Promise(setImmediate).then(() => (hasEnded = true));
  await expect(allEnded([Promise.reject(new Error('early')), slow])).rejects.toThrow('early');
  expect(hasEnded).toBe(true);
});
