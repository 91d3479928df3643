import { expect, test } from 'vitest';
import { KeyedQueue } from './keyed-queue';

test('work on one key takes turns, despite failures, and holds up no other key', async () => {
  const queue = new KeyedQueue();
  const order: string[] = [];
  let fail!: (error: Error) => void;
  const first = queue.run('a', () => new Promise((_resolve, reject) => (fail = reject)));
  void queue.run('a', () => order.push('a'));
  await queue.run('b', () => order.push('b'));
  expect([order, queue.busy('a')]).toEqual([['b'], true]);
  fail(new Error('first'));
  await expect(first).rejects.toThrow('first');
  await queue.idle();
  expect([order, queue.busy('a')]).toEqual([['b', 'a'], false]);
});
