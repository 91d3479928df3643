import { z } from 'zod';
import { count } from '../fields';

/** A sandbox's place in a rollout group. */
export const membership = z.object({
  id: z.string(),
  index: count,
  seed: count,
  /** How many sandboxes had this place before. */
  replaced: count,
});
export type Membership = z.infer<typeof membership>;
