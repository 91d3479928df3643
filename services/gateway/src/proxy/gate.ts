import type { Bus } from '@offshoot/bus';
import {
  INTERPRETER_PORT,
  noSuch,
  OffshootError,
  PROXY_NAMES,
  schedulerCalls,
  stateError,
  type Ingress,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import type { z } from 'zod';
import type { Guard } from '../access/guard';
import { Denial, type Principal } from '../access/principal';
import { grantOf, type Tokens } from '../access/tokens';
import type { Router } from '../router';
import { originOf, type GuestPort, type Visit } from './visit';

export type Found = z.output<typeof schedulerCalls.peek.result>;

/** Leave to reach a port. */
export interface Pass {
  project: string;
  ingress: Ingress;
  /** The token that was good, unless the port is public and none was. */
  token?: { text: string; expiresMs: number };
  /** Names what it rests on, which `isValid` checks again. */
  permission: string;
  isValid(): Promise<boolean>;
  /** Throws if the sandbox does not run. With `anew`, what was known of it is not trusted. */
  nodeUrl(anew?: boolean): Promise<string | null>;
}

interface Parts {
  bus: Pick<Bus, 'call'>;
  guard: Guard;
  router: Router;
  tokens: Tokens;
  proxyUrl: URL | undefined;
}

const HOW = `send the token of port.url in the header ${PROXY_NAMES.tokenHeader}, or open its link`;

/** Decides who reaches a guest's port. */
export class PortGate {
  constructor(private readonly parts: Parts) {}

  async issue(
    { id, port, expiresInMs }: ParsedRequestOf<'port.url'>,
    principal: Principal,
  ): Promise<ResultOf<'port.url'>> {
    const { router, tokens, proxyUrl } = this.parts;
    const sandbox = await router.find(principal.project, id);
    if (!proxyUrl) {
      const message = 'this cluster has no port proxy: set OFFSHOOT_PROXY_PORT on its gateways';
      throw new OffshootError('unsupported', message);
    }
    const grant = grantOf(principal, expiresInMs);
    const token = tokens.sign(['port', id, port], grant);
    const url = originOf(proxyUrl, { id, port });
    return {
      url,
      link: `${url}/?${PROXY_NAMES.token}=${token}`,
      proxyUrl: proxyUrl.origin,
      token,

      expiresAt: new Date(grant.expiresMs).toISOString(),
      public: isPublic(sandbox, port),
    };
  }

  /** A token for every port of a sandbox, which lasts as long as its key. */
  issueForAllPorts(id: string, principal: Principal): string {
    return this.parts.tokens.sign(['ports', id], grantOf(principal, Infinity));
  }

  find(id: string): Promise<Found> {
    return this.parts.bus.call(schedulerCalls.peek, { id });
  }

  /** Without a good token, a sandbox that exists cannot be told from one that does not. */
  async admit(visit: Visit, found: Found): Promise<Pass> {
    const { guard, router } = this.parts;
    const { id, port } = visit;
    const { good, problem, keyId = null } = await this.judge(visit);
    if (found && (good || isPublic(found.sandbox, port))) {
      const { project, state, ingress, group } = found.sandbox;
      const nodeUrl = async (anew = false) => {
        if (state === 'running' && found.nodeUrl !== null && !group && !anew) return found.nodeUrl;
        if (state === 'deleted') throw stateError({ ...found.sandbox, cause: null }, 'running');
        // The reason is the project's business, and a visitor may be anybody.
        return router.locateRunning(project, id).then(
          (route) => route.nodeUrl,
          (error: unknown) => {
            const { code } = OffshootError.from(error);
            throw new OffshootError(code, `sandbox ${id} is not running`, { cause: error });
          },
        );
      };
      const rests = keyId && good ? this.onKey(keyId) : this.onPublicPort(visit);
      return { project, ingress, token: good, nodeUrl, ...rests };
    }
    if (good) throw noSuch('sandbox', id);
    const denial = new Denial('unauthenticated', `${problem}; ${HOW}`);
    if (found)
      guard.noteIfDenied({ project: found.sandbox.project, keyId }, 'port.visit', id, denial);
    throw denial;
  }

  private async judge(
    visit: Visit,
  ): Promise<{ good?: Pass['token']; problem?: string; keyId?: string }> {
    const signed = visit.tokens.flatMap((text) => {
      const { tokens } = this.parts;
      const grant =
        tokens.verify(['port', visit.id, visit.port], text) ??
        tokens.verify(['ports', visit.id], text);
      return grant ? { text, ...grant } : [];
    });
    const fresh = signed.filter(({ expiresMs }) => expiresMs > Date.now());
    for (const { keyId, ...good } of fresh) {
      if (await this.parts.guard.stillAdmits(keyId)) return { good, keyId };
    }
    if (fresh[0]) return { problem: "the token's key has been revoked", keyId: fresh[0].keyId };
    if (signed[0]) return { problem: 'the token has expired', keyId: signed[0].keyId };
    return {
      problem: visit.tokens.length > 0 ? 'the token is not for this port' : 'there is no token',
    };
  }

  private onKey(keyId: string) {
    return { permission: keyId, isValid: () => this.parts.guard.stillAdmits(keyId) };
  }

  private onPublicPort({ id, port }: GuestPort) {
    const isValid = async () => {
      const found = await this.find(id);
      return found !== null && isPublic(found.sandbox, port);
    };
    return { permission: `${id}:${port}`, isValid };
  }
}

const isPublic = ({ state, publicPorts, ingress }: ResultOf<'sandbox.get'>, port: number) =>
  state !== 'deleted' &&
  (publicPorts.includes(port) || (ingress.public && port !== INTERPRETER_PORT));
