import * as z from 'zod';
import { hostPattern } from './network';

const MAX_RULES_BYTES = 4096;

/** They say how a request is framed and where it goes. */
const RESERVED_HEADER =
  /^(host|connection|keep-alive|te|trailer|upgrade|expect|accept-encoding|content-length|transfer-encoding|proxy-.*|__proto__)$/i;

export const headerName = z
  .string()
  .regex(/^[\w-]{1,64}$/, "must be a header's name")
  .refine((text) => !RESERVED_HEADER.test(text), 'cannot hold a secret');
export const headerText = z.string().regex(/^[ -~]*$/, 'must be one line of ASCII');

/** Stands for the value of the secret that it names. */
export const SECRET_REFERENCE = /\{secret:([^{}]*)\}/g;

/** What the egress proxy sets in a guest's requests. Of two rules for one header, the first counts. */
export const headerRules = z
  .array(z.strictObject({ host: hostPattern, name: headerName, value: headerText }))
  .refine(
    (rules) => JSON.stringify(rules).length <= MAX_RULES_BYTES,
    `must hold at most ${MAX_RULES_BYTES} bytes`,
  );
export type HeaderRules = z.infer<typeof headerRules>;

/** Rules as records have them: encrypted by the gateway, for one project. A stored format. */
const sealedRules = z
  .string()
  .regex(/^1\.[A-Za-z0-9+/=]{40,6000}$/, "must be a sandbox's own `headers`");

export const headersRequest = z.union([headerRules, sealedRules]);
