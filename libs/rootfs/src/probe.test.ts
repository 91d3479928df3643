import { expect, test } from 'vitest';
import { usableVersion } from './probe';

test('e2fsprogs must run, and be 1.47 or newer', () => {
  expect(usableVersion('mke2fs 1.47.0 (5-Feb-2023)\n')).toBe('1.47.0');
  expect(() => usableVersion('mke2fs 1.46.5 (30-Dec-2021)\n')).toThrow('1.46.5 is older');
  expect(() => usableVersion('bwrap: no namespaces\n')).toThrow('bwrap: no namespaces');
});
