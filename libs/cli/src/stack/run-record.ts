import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import * as z from 'zod';
import type { Home } from './home';
import { isAlive } from './process-identity';

const identity = z.object({ pid: z.int().min(1), startTicks: z.number(), bootId: z.string() });

const runRecord = z.object({
  version: z.literal(1),
  phase: z.enum(['starting', 'running', 'stopping', 'stopped']),
  supervisor: identity,
  processes: z.array(
    z.object({
      name: z.string(),
      state: z.enum(['starting', 'ready', 'restarting', 'failed', 'stopping', 'stopped']),
      identity: identity.nullable(),
      url: z.string().nullable(),
    }),
  ),
  /** What went wrong in the stop, for the `down` that asked for it. */
  problems: z.array(z.string()),
});

export type RunRecord = z.infer<typeof runRecord>;
export type ProcessRecord = RunRecord['processes'][number];

export function readRun(home: Home): RunRecord | null {
  let value: unknown;
  try {
    value = JSON.parse(readFileSync(home.runFile, 'utf8'));
  } catch (error) {
    // The file is not synced, so a power cut may tear it. Its processes are gone then.
    if (error instanceof SyntaxError) return null;
    if (['ENOENT', 'ENOTDIR'].includes((error as NodeJS.ErrnoException).code ?? '')) return null;
    throw error;
  }
  const parsed = runRecord.safeParse(value);
  if (parsed.success) return parsed.data;
  throw new Error(`${home.runFile} is not valid, or comes from a newer Offshoot`);
}

/** Synchronous, so that a child is on record before anything else can happen. */
export function writeRun(home: Home, run: RunRecord): void {
  writeFileSync(`${home.runFile}.new`, `${JSON.stringify(run, null, 2)}\n`, { mode: 0o600 });
  renameSync(`${home.runFile}.new`, home.runFile);
}

export const isRunning = ({ identity }: ProcessRecord) => identity !== null && isAlive(identity);

/** Whether the stack takes calls, or is about to again. It can without its supervisor. */
export function isServing(run: RunRecord | null): boolean {
  if (run?.phase !== 'running') return false;
  const gateway = run.processes.find(({ name }) => name === 'gateway');
  return isAlive(run.supervisor) || (gateway !== undefined && isRunning(gateway));
}
