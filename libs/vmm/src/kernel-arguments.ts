import { cpus } from 'node:os';

/** The guest kernel's command line on every VMM. A driver appends what only it needs. */
export function kernelArguments(channel: 'serial' | 'vsock', extra: string[]): string {
  return [
    'console=ttyS0 quiet loglevel=3',
    // A panic ends the VMM, which is how the platform learns of it.
    'panic=-1',
    'pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd',
    'random.trust_cpu=on cryptomgr.notests audit=0 nowatchdog',
    // Memory that a guest never writes is never stored, and stays shared between clones.
    'init_on_alloc=0 transparent_hugepage=madvise',
    `offshoot.channel=${channel}`,
    ...extra,
  ].join(' ');
}

/**
 * What a guest on KVM needs if its host is itself emulated. KVM there never learns which
 * registers a guest has enabled for XSAVE, so a guest that uses it loses its SSE state.
 * Mitigations and random addresses protect nothing there, and cost much.
 */
export function kvmArguments(): string[] {
  return cpus()[0]?.model.startsWith('QEMU TCG') ? ['noxsave', 'mitigations=off norandmaps'] : [];
}
