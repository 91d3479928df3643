import type { OperationName, RequestOf, ResultOf } from '@offshoot/contracts';
import type { Relay } from '@offshoot/http-relay';
import type { Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';
import type { Guard } from '../access/guard';
import type { Leashes } from '../access/leashes';
import { Denial, type Principal } from '../access/principal';
import type { Subject, Tokens } from '../access/tokens';
import type { Dispatcher } from '../dispatcher';
import type { PortGate } from '../proxy/gate';
import type { Router } from '../router';
import type { Transfers } from '../transfers';

export interface E2bParts {
  dispatcher: Dispatcher;
  guard: Guard;
  gate: PortGate;
  leashes: Leashes;
  router: Router;
  tokens: Tokens;
  transfers: Transfers;
  /** To guests' ports, for requests that come to the API's listener. */
  visits: Relay;
  redis: Redis;
  log: Logger;
  scale: number;
  publicUrl: string;
  proxyUrl: URL | undefined;
}

/** Our own API, as one key may use it. The E2B protocol has no other way to a sandbox. */
export type Call = <Name extends OperationName>(
  name: Name,
  request: RequestOf<Name>,
) => Promise<ResultOf<Name>>;

export interface Admitted {
  principal: Principal;
  call: Call;
}

export const admitted = ({ dispatcher }: E2bParts, principal: Principal): Admitted => ({
  principal,
  call: (name, request) => dispatcher.call(principal, name, request),
});

/** A token's bearer acts with the key that asked for it. */
export async function admitToken(
  parts: E2bParts,
  subject: Subject,
  token: string | undefined,
): Promise<Admitted> {
  const grant = parts.tokens.verify(subject, token ?? '');
  if (grant && grant.expiresMs > Date.now()) {
    return admitted(parts, await parts.guard.admitFor(grant.keyId, `e2b.${subject[0]}`));
  }
  const problem = grant ? 'has expired' : token ? 'is wrong' : 'is missing';
  throw new Denial('unauthenticated', `the access token ${problem}`);
}
