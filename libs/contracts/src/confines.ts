import * as z from 'zod';
import { durationMs } from './fields';
import { networkPolicy, OPEN_NETWORK } from './network';

const limitFields = {
  /** Of one processor of the node, for the whole VMM. */
  cpuPercent: z.int().min(10).max(3200).nullable(),
  /** These two hold for each drive, for reads and writes together. */
  diskMibPerSecond: z.int().min(1).max(100_000).nullable(),
  diskIops: z.int().min(10).max(10_000_000).nullable(),
  /** In each direction. */
  networkMibPerSecond: z.int().min(1).max(4000).nullable(),
};

/** Null means no limit. */
export const rateLimits = z.object(limitFields);
export type RateLimits = z.infer<typeof rateLimits>;
export const NO_RATE_LIMITS: RateLimits = {
  cpuPercent: null,
  diskMibPerSecond: null,
  diskIops: null,
  networkMibPerSecond: null,
};
/** A field that is left out stays as it is. */
export const limitsRequest = z.strictObject(limitFields).partial();

const MIN_IDLE_MS = 1000;
/** Its node parks it once it has been idle for this long. Null means only when memory is short. */
export const idleMs = durationMs.min(MIN_IDLE_MS).nullable();

/** What a node holds a guest to, from outside it. */
export const confines = z.object({
  network: networkPolicy.default(OPEN_NETWORK),
  limits: rateLimits.default(NO_RATE_LIMITS),
  /** The names of the secrets that are added to its requests. */
  secrets: z.array(z.string()).default([]),
  /** Its header rules, encrypted. */
  headers: z.string().nullable().default(null),
  idleMs: idleMs.default(null),
});
export type Confines = z.infer<typeof confines>;
export const UNCONFINED: Confines = {
  network: OPEN_NETWORK,
  limits: NO_RATE_LIMITS,
  secrets: [],
  headers: null,
  idleMs: null,
};

/** Whether the egress proxy may add to its requests, so that its guest trusts that proxy. */
export const isBrokered = ({ secrets, headers }: Confines) =>
  secrets.length > 0 || headers !== null;
