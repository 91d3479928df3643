import { z } from 'zod';
import { name, reference, timestamp } from '../fields';
import { hostPattern } from '../network';
import { changes, reads } from './operation';

export const SECRET_MARK = '{secret}';
export const MAX_SANDBOX_SECRETS = 8;

/** They say how a request is framed and where it goes. */
const RESERVED_HEADER =
  /^(host|connection|keep-alive|te|trailer|upgrade|expect|accept-encoding|content-length|transfer-encoding|proxy-.*)$/i;
const PRINTABLE = /^[ -~]*$/;

/** No call shows its value. */
export const secretInfo = z.object({
  name: z.string(),
  hosts: z.array(z.string()),
  header: z.string(),
  format: z.string(),
  httpsOnly: z.boolean(),
  updatedAt: timestamp,
});
export type SecretInfo = z.infer<typeof secretInfo>;

export const secretApi = {
  /** Makes it, or replaces it whole. So nobody sends it to new hosts without knowing it. */
  'secret.set': changes(
    'gateway',
    z.strictObject({
      name,
      value: z
        .string()
        .trim()
        .min(8, 'must have at least 8 characters')
        .max(8192)
        .regex(PRINTABLE, 'must be one line of ASCII'),
      hosts: z.array(hostPattern).min(1).max(16),
      header: z
        .string()
        .regex(/^[\w-]{1,64}$/, "must be a header's name")
        .refine((text) => !RESERVED_HEADER.test(text), 'cannot hold a secret')
        .default('Authorization'),
      /** The header's value. The default is `Bearer {secret}` for Authorization, and else `{secret}`. */
      format: z
        .string()
        .max(256)
        .regex(PRINTABLE, 'must be one line of ASCII')
        .refine((text) => text.includes(SECRET_MARK), `must hold ${SECRET_MARK}`)
        .optional(),
      httpsOnly: z.boolean().default(false),
    }),
    secretInfo,
  ),
  'secret.list': reads('gateway', z.strictObject({}), z.object({ secrets: z.array(secretInfo) })),
  'secret.delete': changes('gateway', z.strictObject({ name: reference }), secretInfo),
};
