import * as z from 'zod';
import { errorBody } from '../errors';
import { count, timestamp } from '../fields';
import { template } from './template';

export const jobState = z.enum(['running', 'succeeded', 'failed', 'cancelled']);

/** Work that goes on after the request that started it has been answered. */
export const job = z.object({
  id: z.string(),
  kind: z.enum(['pull', 'build', 'prepare']),
  /** A job that waits for its turn is `running` too. */
  state: jobState,
  /** What it works on, for people to read. */
  description: z.string(),
  /** What a pull or a build made. */
  template: template.nullable(),
  /** How far a prepare has come. It has failed if, in the end, any image has. */
  images: z.object({ total: count, succeeded: count, failed: count }).nullable(),
  error: errorBody.nullable(),
  createdAt: timestamp,
  endedAt: timestamp.nullable(),
});
export type Job = z.infer<typeof job>;

export const jobLogEntry = z.object({
  /** The platform writes one line, with no line end. A guest writes any piece of its output. */
  source: z.enum(['platform', 'guest']),
  text: z.string(),
});
export type JobLogEntry = z.infer<typeof jobLogEntry>;

/** A piece of a job that can be shown as a bar, such as a layer. */
export const jobTask = z.object({
  id: z.string(),
  label: z.string(),
  state: z.enum(['waiting', 'running', 'done', 'cached']),
  doneBytes: z.number(),
  /** Null if it is not known. */
  totalBytes: z.number().nullable(),
});
export type JobTask = z.infer<typeof jobTask>;

/** What became of one image of a prepare. */
export const imageReport = z.object({
  /** As the request spelled it. */
  image: z.string(),
  state: z.enum(['succeeded', 'failed']),
  /** Both are false if there was nothing left to do. */
  imported: z.boolean(),
  booted: z.boolean(),
  templateId: z.string().nullable(),
  error: errorBody.nullable(),
  durationMs: count,
});
export type ImageReport = z.infer<typeof imageReport>;
