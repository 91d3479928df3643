import * as z from 'zod';
import { count, labels, name, reference, timestamp } from '../fields';
import { headerName, headerText } from '../header-rules';
import { hostPattern } from '../network';
import { changes, reads } from './operation';

export const SECRET_MARK = '{secret}';
export const MAX_SANDBOX_SECRETS = 8;

/** No call shows its value. */
export const secretInfo = z.object({
  name: z.string(),
  /** Empty if it was set with `anyHost`. */
  hosts: z.array(z.string()),
  header: z.string(),
  format: z.string(),
  httpsOnly: z.boolean(),
  labels: z.record(z.string(), z.string()).default({}),
  /** Rises each time that it is set. */
  revision: count.default(1),
  /** Null if that is not known. */
  createdAt: timestamp.nullable().default(null),
  updatedAt: timestamp,
});
export type SecretInfo = z.infer<typeof secretInfo>;

export const secretApi = {
  /** Makes it, or replaces it whole. So nobody sends it to new hosts without knowing it. */
  'secret.set': changes(
    'gateway',
    z
      .strictObject({
        name,
        value: z
          .string()
          .trim()
          .min(8, 'must have at least 8 characters')
          .max(8192)
          .pipe(headerText),
        hosts: z.array(hostPattern).min(1).max(16).optional(),
        /** In place of `hosts`: a sandbox's header rules may send it anywhere, and nothing else sends it. */
        anyHost: z.boolean().default(false),
        header: headerName.default('Authorization'),
        /** The header's value. The default is `Bearer {secret}` for Authorization, and else `{secret}`. */
        format: headerText
          .max(256)
          .refine((text) => text.includes(SECRET_MARK), `must hold ${SECRET_MARK}`)
          .optional(),
        httpsOnly: z.boolean().default(false),
        labels: labels.optional(),
      })
      .refine((r) => r.anyHost === (r.hosts === undefined), 'give either "hosts" or "anyHost"'),
    secretInfo,
  ),
  'secret.list': reads('gateway', z.strictObject({}), z.object({ secrets: z.array(secretInfo) })),
  'secret.delete': changes('gateway', z.strictObject({ name: reference }), secretInfo),
};
