import * as z from 'zod';
import { token } from '../fields';
import { call } from './call';

const ofSandbox = z.object({ sandboxId: token });

/** Each answers only for a sandbox that has a guest, and only of the secrets that it was given. */
export const gatewayCalls = {
  /** The hosts that they are bound to, and the authority that the guest must trust for those. */
  bindings: call(
    'gateway.bindings',
    ofSandbox,
    z.object({ hosts: z.array(z.string()), authority: z.string() }),
  ),
  /** What to add to requests for one host, and a certificate for it. Null if there is nothing. */
  credentials: call(
    'gateway.credentials',
    ofSandbox.extend({ host: z.string() }),
    z
      .object({
        headers: z.array(
          z.object({
            name: z.string(),
            value: z.string(),
            secrets: z.array(z.string()),
            httpsOnly: z.boolean(),
          }),
        ),
        cert: z.string(),
        key: z.string(),
      })
      .nullable(),
  ),
};
