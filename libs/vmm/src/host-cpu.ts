import { readFileSync } from 'node:fs';

/**
 * Instructions that a guest's programs choose once and then keep using. The many other flags
 * change with kernel and microcode updates, which must not strand a paused sandbox.
 */
const INSTRUCTION_SETS =
  /^(sse.*|ssse3|avx.*|amx.*|fma|f16c|bmi[12]|adx|v?aes|v?pclmulqdq|sha_ni|gfni|popcnt|movbe|rdrand|rdseed|xsave.*|fsgsbase|pku|clwb|clflushopt)$/;

function cpuInfo(field: string): string {
  const line = new RegExp(`^${field}\\s*: (.*)$`, 'mi').exec(readFileSync('/proc/cpuinfo', 'utf8'));
  return line?.[1] ?? '';
}

export const hostCpuFlags = (): string[] => cpuInfo('flags').split(' ');

/** The vendor and the instruction sets that a KVM guest sees on this host, as sorted words. */
export function hostCpuFeatures(): string {
  const sets = hostCpuFlags().filter((flag) => INSTRUCTION_SETS.test(flag));
  return [cpuInfo('vendor_id'), ...sets].sort().join(' ');
}

/** The rate of the time stamp counter. Linux on x86 reports twice that as BogoMIPS. */
export const hostTscKhz = (): number => Math.round(Number(cpuInfo('bogomips')) * 500);
