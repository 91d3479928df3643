import * as z from 'zod';
import { guestPort } from './fields';

const fields = {
  /** Every port is served with no token, but for that of the interpreter. */
  public: z.boolean(),
  /** The `Host` that the guest is shown, with `{port}` for the port. Null passes the visitor's. */
  host: z
    .string()
    .max(255)
    .regex(/^([\w.:[\]-]|\{port\})+$/, 'must be a host, perhaps with a port')
    .nullable(),
  /** The ports on which the guest speaks TLS. Its certificates are not checked. */
  tlsPorts: z.array(guestPort).max(64),
  /** Whose form the proxy's own errors take. */
  errors: z.enum(['offshoot', 'e2b']),
};

/** How the port proxy serves a sandbox. */
export const ingress = z.object(fields);
export type Ingress = z.infer<typeof ingress>;
export const USUAL_INGRESS: Ingress = {
  public: false,
  host: null,
  tlsPorts: [],
  errors: 'offshoot',
};
export const ingressRequest = z.strictObject(fields).partial();

/** Whoever reaches it can run code, so only `port.set` makes it public. */
export const INTERPRETER_PORT = 49_999;
