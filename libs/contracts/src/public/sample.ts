import * as z from 'zod';
import { count, timestamp } from '../fields';

const figures = {
  /** Since the sample before, of one processor of the node. It includes the VMM's own work. */
  cpuPercent: z.number(),
  /** What the guest does not share with its clones. */
  hostMemoryBytes: count,
  /** These four are since the sample before. */
  diskReadBytes: count,
  diskWrittenBytes: count,
  networkReceivedBytes: count,
  networkSentBytes: count,
  /** The guest's own word, or null if it gave none. */
  memoryUsedBytes: count.nullable(),
  memoryCachedBytes: count.nullable(),
  diskUsedBytes: count.nullable(),
};

export const sample = z.object({ at: timestamp, intervalMs: count, ...figures });
export type Sample = z.infer<typeof sample>;
