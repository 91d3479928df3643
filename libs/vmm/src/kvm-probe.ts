import { closeSync, existsSync, openSync } from 'node:fs';
import { hostCpuFlags } from './host-cpu';

export interface Probe {
  usable: boolean;
  reason: string;
}

/** The CPU's flag for VT-x or AMD-V, if it has either. */
export const virtualizationFlag = (): string | undefined =>
  hostCpuFlags().find((flag) => flag === 'vmx' || flag === 'svm');

/**
 * Whether KVM can run a stock guest kernel here. That /dev/kvm opens proves nothing: PVM offers
 * the same device without hardware support, and runs only guests that were built for it.
 */
export function probeKvm(): Probe {
  if (!existsSync('/dev/kvm')) return { usable: false, reason: 'there is no /dev/kvm' };
  const extension = virtualizationFlag();
  if (!extension) {
    const pvm = existsSync('/sys/module/kvm_pvm') ? ' (/dev/kvm is PVM)' : '';
    return { usable: false, reason: `the CPU has neither VT-x nor AMD-V${pvm}` };
  }
  try {
    closeSync(openSync('/dev/kvm', 'r+'));
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    return { usable: false, reason: `this user cannot open /dev/kvm (${code}); join group kvm` };
  }
  return { usable: true, reason: `/dev/kvm opens and the CPU has ${extension}` };
}
