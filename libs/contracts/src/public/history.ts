import * as z from 'zod';
import { count, reference } from '../fields';
import { changes, reads } from './operation';
import { queueMs, sandbox } from './sandbox';
import { step } from './step';

const id = reference;
/** The `next` of the page before. */
const after = z
  .string()
  .regex(/^\d{1,15}(:\d{1,15})?$/, 'must be the "next" of a page')
  .optional();
const next = z.string().nullable();

export const historyApi = {
  /** Every branch, in order of number. `head` is the step that the sandbox goes on from. */
  'history.list': reads(
    'scheduler',
    z.strictObject({ id, limit: z.int().min(1).max(1000).default(1000), after }),
    z.object({ steps: z.array(step), head: count.nullable(), next }),
  ),
  'history.get': reads('scheduler', z.strictObject({ id, step: count }), step),
  /** JSON Lines: the steps that lead from step 0 to `step`, or else to the head. */
  'history.export': reads(
    'scheduler',
    z
      .strictObject({ id, step: count.optional(), allBranches: z.boolean().default(false), after })
      .refine((r) => r.step === undefined || !r.allBranches, 'give "step" or "allBranches"'),
    z.object({ text: z.string(), next }),
  ),
  /** Makes a step now: of a started command that has ended, or of no command. */
  'history.record': changes(
    'gateway',
    z.strictObject({ id, commandId: reference.optional() }),
    step,
  ),
  /** Takes a running, paused or lost sandbox back to a step, and leaves it running. */
  'sandbox.rewind': changes('scheduler', z.strictObject({ id, step: count, queueMs }), sandbox),
};
