import type { ExecResult } from '@offshoot/contracts';

export const jsonBytes = (value: unknown) => Buffer.byteLength(JSON.stringify(value)) - 2;

/** The longest start of `text` that takes at most `maxBytes` in JSON, and cuts no character. */
export function headOf(text: string, maxBytes: number): string {
  let [fits, tooLong] = [0, Math.min(text.length, maxBytes) + 1];
  const cut = (length: number) => text.slice(0, length).replace(/\p{Surrogate}$/u, '');
  const longest = cut(tooLong - 1);
  if (jsonBytes(longest) <= maxBytes) return longest;
  while (tooLong - fits > 1) {
    const middle = (fits + tooLong) >>> 1;
    if (jsonBytes(cut(middle)) <= maxBytes) fits = middle;
    else tooLong = middle;
  }
  return cut(fits);
}

type Output = Pick<ExecResult, 'stdout' | 'stderr' | 'truncated'>;

/** Keeps at most `maxBytes` of each stream, counted as JSON. */
export function withOutputCut<Result extends Output>(result: Result, maxBytes: number): Result {
  const [stdout, stderr] = [headOf(result.stdout, maxBytes), headOf(result.stderr, maxBytes)];
  const truncated = result.truncated || stdout !== result.stdout || stderr !== result.stderr;
  return { ...result, stdout, stderr, truncated };
}

/** The end of a command whose sandbox is gone. That is never shown as an exit code. */
export const lostResult = (cause: string): Omit<ExecResult, 'commandId'> => ({
  outcome: 'sandbox_lost',
  cause,
  exitCode: null,
  signal: null,
  durationMs: 0,
  stdout: '',
  stderr: '',
  truncated: false,
  stdoutBytes: 0,
  stderrBytes: 0,
});
