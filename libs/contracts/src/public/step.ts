import * as z from 'zod';
import { count, timestamp } from '../fields';
import { commandExit } from './command';

/** The oldest steps after these are forgotten altogether. */
export const MAX_STEPS = 10_000;
export const MAX_KEPT_STEPS = 5000;
export const MAX_STEP_OUTPUT_BYTES = 64 * 1024;

const policyFields = {
  /** So many of the latest steps keep their state, and so does step 0. */
  keepSteps: z.int().min(1).max(MAX_KEPT_STEPS),
  /** How much of the start of each stream a step records. */
  outputBytes: count.max(MAX_STEP_OUTPUT_BYTES),
};

export const historyPolicy = z.object(policyFields);
export type HistoryPolicy = z.infer<typeof historyPolicy>;
export const USUAL_HISTORY: HistoryPolicy = { keepSteps: 256, outputBytes: 16 * 1024 };

export const historyRequest = z.union(
  [z.boolean(), z.strictObject(policyFields).partial()],
  `must be true, false, or an object with "keepSteps" (1 to ${MAX_KEPT_STEPS}) and "outputBytes" (at most ${MAX_STEP_OUTPUT_BYTES})`,
);

/** A command that has ended. Its input and variables are left out, since they may be secret. */
export const stepCommand = z.object({
  commandId: z.string(),
  /** One of these two is null. */
  argv: z.array(z.string()).nullable(),
  script: z.string().nullable(),
  /** They were shortened to 8 KiB. */
  clipped: z.boolean(),
  user: z.string().nullable(),
  cwd: z.string().nullable(),
  ...commandExit.shape,
  stdout: z.string(),
  stderr: z.string(),
  truncated: z.boolean(),
  stdoutBytes: count,
  stderrBytes: count,
});
export type StepCommand = z.infer<typeof stepCommand>;

export const step = z.object({
  number: count,
  /** The step that the sandbox was at before. Steps with one parent are branches. */
  parent: count.nullable(),
  at: timestamp,
  /** Null for step 0, and for a step that was recorded with no command. */
  command: stepCommand.nullable(),
  /** What its state survives, as for a pause. Null means that it has none to go back to. */
  durability: z.enum(['node', 'store']).nullable(),
  /** Why it has none. */
  cause: z.string().nullable(),
});
export type Step = z.infer<typeof step>;
