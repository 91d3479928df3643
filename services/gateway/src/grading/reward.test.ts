import { expect, test } from 'vitest';
import { rewardOf } from './reward';

const exited = (exitCode: number) => ({ outcome: 'exited', exitCode }) as const;

test.each([
  ['1', 1],
  ['-0.25\n', -0.25],
  ['\ufeff 1E-3\r\n', 0.001],
  ['+.5', 0.5],
])('%j is a reward, whatever the exit code', (text, reward) => {
  expect([rewardOf(exited(0), text), rewardOf(exited(1), text)]).toEqual([reward, reward]);
});

test.each([
  '',
  '\n',
  'NaN',
  'inf',
  'Infinity',
  '1e999',
  '0x10',
  '1,5',
  '1\n0',
  'true',
  '0'.repeat(1024),
])('%j is refused', (text) =>
  expect(() => rewardOf(exited(0), text)).toThrow('not a finite number'),
);

test('with no file the exit code decides, and no file saves a verifier that was cut short', () => {
  expect([0, 1].map((code) => rewardOf(exited(code), null))).toEqual([1, 0]);
  expect(rewardOf({ outcome: 'signalled', exitCode: null }, null)).toBe(0);
  for (const outcome of ['timeout', 'out_of_memory'] as const) {
    expect(rewardOf({ outcome, exitCode: null }, 'half writ')).toBe(0);
  }
});
