import { spawn } from 'node:child_process';
import { once } from 'node:events';
import type { Writable } from 'node:stream';
import { checkoutRoot } from '@offshoot/assets';
import { runInKvmHost } from './kvm-host';

/** Everything takes this many times longer under emulation. */
const EMULATED_TIMEOUT_SCALE = '10';

export interface SuiteRun {
  /** Arguments for `vitest run`. */
  args: string[];
  env: Record<string, string>;
  /** Whether to run in the emulated KVM host instead of on this machine. */
  emulated: boolean;
  timeoutMs: number;
  /** Takes both stdout and stderr. */
  output: Writable;
}

/** Runs test files in a Vitest of their own, and resolves with its exit code. */
export async function runSuites(run: SuiteRun): Promise<number> {
  const { env, timeoutMs, output } = run;
  const args = ['node_modules/vitest/vitest.mjs', 'run', '--reporter=verbose', ...run.args];
  if (run.emulated) {
    const scale = process.env.OFFSHOOT_TIMEOUT_SCALE || EMULATED_TIMEOUT_SCALE;
    return runInKvmHost({
      argv: [process.execPath, ...args],
      env: { OFFSHOOT_TIMEOUT_SCALE: scale, NO_COLOR: '1', ...env },
      timeoutMs,
      stdout: output,
      stderr: output,
    });
  }
  const child = spawn(process.execPath, args, {
    cwd: checkoutRoot(),
    env: { ...process.env, ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
    timeout: timeoutMs,
  });
  for (const stream of [child.stdout, child.stderr]) stream.pipe(output, { end: false });
  const [code, signal] = (await once(child, 'close')) as [number | null, string | null];
  if (code === null) throw new Error(`Vitest was ended by ${signal}`);
  return code;
}
