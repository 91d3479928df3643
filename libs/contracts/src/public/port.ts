import * as z from 'zod';
import { durationMs, guestPort, reference, timestamp } from '../fields';
import { changes, reads } from './operation';
import { sandbox } from './sandbox';

export const DEFAULT_PORT_TOKEN_MS = 24 * 3600_000;
export const MAX_PUBLIC_PORTS = 64;

/** What the port proxy reads of a request. None of it reaches the guest. */
export const PROXY_NAMES = {
  sandboxHeader: 'offshoot-sandbox-id',
  portHeader: 'offshoot-sandbox-port',
  tokenHeader: 'offshoot-token',
  /** With this one, the API's listener serves a guest too. */
  e2bSandboxHeader: 'e2b-sandbox-id',
  /** In a link's query, and then as a cookie. */
  token: 'offshoot_token',
};

const ofPort = { id: reference, port: guestPort };

export const portApi = {
  /** Stores nothing: a token is signed. It ends early with the key that asked for it. */
  'port.url': reads(
    'gateway',
    z.strictObject({ ...ofPort, expiresInMs: durationMs.default(DEFAULT_PORT_TOKEN_MS) }),
    z.object({
      /** The port's own origin. */
      url: z.string(),
      /** `url` with the token, for a browser. */
      link: z.string(),
      /** Takes the sandbox and the port in headers, and needs no wildcard name. */
      proxyUrl: z.string(),
      token: z.string(),
      expiresAt: timestamp,
      public: z.boolean(),
    }),
  ),
  /** A public port needs no token. Forks do not inherit that. */
  'port.set': changes('scheduler', z.strictObject({ ...ofPort, public: z.boolean() }), sandbox),
};
