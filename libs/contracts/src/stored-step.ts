import * as z from 'zod';
import { step } from './public/step';
import { vmmIdentity } from './snapshot-manifest';

/** A stored format: in the scheduler's Redis, and beside the step's snapshot in the object store. */
export const storedStep = step.omit({ durability: true }).extend({
  version: z.literal(1),
  /** The step names it from before it is made, and after it is discarded. */
  snapshot: z
    .object({
      id: z.string(),
      originId: z.string(),
      capturedAt: z.string(),
      vmm: vmmIdentity.optional(),
      diskOnly: z.literal(true).optional(),
    })
    .nullable(),
});
export type StoredStep = z.infer<typeof storedStep>;
