import * as z from 'zod';
import { count } from '../fields';

/** A sandbox's place in a rollout group. */
export const membership = z.object({
  id: z.string(),
  index: count,
  seed: count,
  /** How many times it was lost after its first command, and started anew. */
  replaced: count,
});
export type Membership = z.infer<typeof membership>;
