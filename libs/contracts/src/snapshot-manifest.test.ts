import { expect, test } from 'vitest';
import { incompatibility, type VmmIdentity } from './snapshot-manifest';

const saved: VmmIdentity = {
  name: 'firecracker',
  version: 'v1.16.1',
  accelerator: 'kvm',
  cpuFeatures: 'GenuineIntel avx avx2',
};

test('a snapshot runs on a later patch release, and on a CPU with more features', () => {
  expect(
    incompatibility(saved, {
      ...saved,
      version: '1.16.9',
      cpuFeatures: 'GenuineIntel avx avx2 gfni',
    }),
  ).toBeNull();
});

test.each<[Partial<VmmIdentity>, string]>([
  [{ version: 'v1.17.0' }, 'the node runs firecracker 1.17 on kvm'],
  [{ name: 'qemu', accelerator: 'tcg' }, 'the node runs qemu'],
  [{ cpuFeatures: 'GenuineIntel avx' }, 'lacks avx2'],
  [{ cpuFeatures: 'AuthenticAMD avx avx2' }, 'lacks GenuineIntel'],
])('it does not run on %o', (host, reason) => {
  expect(incompatibility(saved, { ...saved, ...host })).toContain(reason);
});
