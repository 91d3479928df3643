import { expect, test } from 'vitest';
import { select, type Capabilities, type Preference } from './selection';

const pick = (works: string, wanted: Partial<Preference> = {}) => {
  const parts = ['kvm', 'firecracker', 'qemu', 'ublk', 'fuse'];
  const can = parts.map((part) => [
    part,
    { usable: works.includes(part), reason: `${part} is absent` },
  ]);
  const chosen = select(Object.fromEntries(can) as Capabilities, {
    vmm: 'auto',
    frontEnd: 'auto',
    ...wanted,
  });
  return `${chosen.vmm} ${chosen.accelerator} ${chosen.frontEnd}: ${chosen.reason}`;
};

test('the best that works is picked, with the reason', () => {
  expect(pick('kvm firecracker qemu ublk fuse')).toMatch(/^firecracker kvm ublk/);
  expect(pick('kvm firecracker qemu fuse')).toBe('firecracker kvm fuse: no ublk: ublk is absent');
  expect(pick('kvm qemu ublk fuse')).toBe('qemu kvm fuse: no Firecracker: firecracker is absent');
  expect(pick('qemu fuse')).toMatch(/^qemu tcg fuse/);
  expect(() => pick('qemu')).toThrow('fuse cannot be used here: fuse is absent');
});

test('a wish is honoured or refused', () => {
  expect(pick('kvm firecracker qemu ublk fuse', { vmm: 'qemu' })).toBe(
    'qemu kvm fuse: qemu was asked for',
  );
  expect(() => pick('qemu fuse', { vmm: 'firecracker' })).toThrow('firecracker cannot be used');
  expect(() => pick('kvm firecracker fuse', { frontEnd: 'ublk' })).toThrow('ublk cannot be used');
  expect(() => pick('qemu ublk fuse', { vmm: 'qemu', frontEnd: 'ublk' })).toThrow('needs the fuse');
});
