import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { TIMEOUT_SCALE } from '@offshoot/testing';

const COMMAND_TIMEOUT_MS = 120_000 * TIMEOUT_SCALE;

/** Runs a program, and returns its stdout. A failure throws. */
export async function run(...[program = '', ...words]: string[]): Promise<string> {
  return (await promisify(execFile)(program, words, { timeout: COMMAND_TIMEOUT_MS })).stdout;
}

/** For what may go away while it is being read, as processes and a node's files do. */
export function unlessGone<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch (error) {
    const { code = '' } = error as NodeJS.ErrnoException;
    if (['ENOENT', 'ESRCH', 'EIO', 'ENOTDIR', 'EACCES'].includes(code)) return undefined;
    throw error;
  }
}

export const textOf = (path: string) => unlessGone(() => readFileSync(path, 'utf8')) ?? '';

export const signal = (pid: number, name: NodeJS.Signals) =>
  void unlessGone(() => process.kill(pid, name));
