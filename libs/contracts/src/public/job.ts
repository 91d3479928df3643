import { z } from 'zod';
import { errorBody } from '../errors';
import { count, durationMs, reference, sizes, text, timestamp, waitMs } from '../fields';
import { changes, reads } from './operation';
import { template } from './template';

/** A registry's user and password, or a refresh token that a login gave. */
export const registryAuth = z.union([
  z.strictObject({ username: text(1024), password: text(16_384) }),
  z.strictObject({ identityToken: text(16_384) }),
]);
export type RegistryAuth = z.infer<typeof registryAuth>;
/** By the registry's host, with its port if it has one. */
export const registryAuths = z.record(text(260), registryAuth);
export type RegistryAuths = z.infer<typeof registryAuths>;

/** What a pull and a build may both say of the template that they make. */
export const templateOptions = {
  ...sizes.shape,
  /** Shell text that is left running in the snapshot. */
  start: text(16_384).min(1).optional(),
  /** Shell text that is repeated until it exits with 0, before the snapshot. */
  ready: text(16_384).min(1).optional(),
  readyTimeoutMs: durationMs.max(3600_000).optional(),
  auths: registryAuths.optional(),
  /** How long to wait for the job's end before answering. It goes on either way. */
  waitMs: count.max(3600_000).default(0),
};

export const job = z.object({
  id: z.string(),
  kind: z.enum(['pull', 'build', 'prepare']),
  state: z.enum(['running', 'succeeded', 'failed', 'cancelled']),
  template: template.nullable(),
  error: errorBody.nullable(),
  createdAt: timestamp,
  endedAt: timestamp.nullable(),
});
export type Job = z.infer<typeof job>;

export const jobApi = {
  'job.read': reads(
    'image-cache',
    z.strictObject({ id: reference, offset: count.default(0), waitMs }),
    z.object({ job }),
  ),
  'job.cancel': changes('image-cache', z.strictObject({ id: reference }), job),
};
