import * as z from 'zod';
import { count, timestamp } from '../fields';
import { sandbox } from './sandbox';

export const EVENT_STREAM = 'OFFSHOOT_EVENTS';
export const EVENT_SUBJECT_PREFIX = 'offshoot.events.v1.';

/** One stretch of running time. `number` is the sandbox's sequence when it began. */
export const run = z.object({ number: count, startedAt: timestamp, endedAt: timestamp.nullable() });
export type Run = z.infer<typeof run>;

/** A sandbox came to rest in another state. Delivery is at least once. */
export const lifecycleEvent = z.object({
  version: z.literal(1),
  type: z.enum(['running', 'paused', 'lost', 'deleted']),
  sandbox,
  /** The run that this event began or ended. */
  run: run.nullable(),
});
export type LifecycleEvent = z.infer<typeof lifecycleEvent>;

export const eventSubject = ({ type, sandbox }: LifecycleEvent) =>
  `${EVENT_SUBJECT_PREFIX}${sandbox.project}.${sandbox.id}.${type}`;
