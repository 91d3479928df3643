import { DEFAULT_PROJECT, hasCode, OffshootError, SCOPES } from '@offshoot/contracts';
import { bearerCheck, bearerOf } from '@offshoot/service';
import type { Audit } from './audit';
import { endOf, type Keys, type Presented } from './keys';
import { Denial, permit, ROOT_KEY_ID, type Principal } from './principal';
import type { Projects } from './projects';
import type { Rule } from './rules';

/** Anything else is wrong, and Redis need not be asked. */
const ISSUED = /^e2b_[0-9a-f]{40}$/;

/** Stands for a key in the audit log. */
const PLATFORM_ID = 'platform';

type Actor = { project: string; keyId: string | null };
const NOBODY: Actor = { project: DEFAULT_PROJECT, keyId: null };

const unauthenticated = (problem: string) =>
  new Denial('unauthenticated', `${problem}; send "Authorization: Bearer KEY"`);

/** Stands at every door: it knows keys, and enters each refusal in the audit log. */
export class Guard {
  private readonly isRoot: (authorization: string | undefined) => boolean;
  private readonly root: Principal;

  constructor(
    rootKey: string,
    private readonly keys: Keys,
    private readonly projects: Projects,
    private readonly audit: Audit,
  ) {
    this.isRoot = bearerCheck(rootKey);
    this.root = {
      keyId: ROOT_KEY_ID,
      project: DEFAULT_PROJECT,
      scopes: SCOPES,
      sandboxId: null,
      expiresAt: null,
      secret: rootKey,
      quota: async () => (await projects.get(DEFAULT_PROJECT)).quota,
    };
  }

  /** Checks the key, its project's rate, and the rule if there is one. */
  async admit(authorization: string | undefined, name: string, rule?: Rule): Promise<Principal> {
    if (this.isRoot(authorization)) return this.root;
    const secret = bearerOf(authorization) ?? '';
    const found = ISSUED.test(secret) ? await this.keys.present({ secret }) : null;
    if (!found) {
      const problem = authorization ? 'the API key is wrong' : 'the request has no API key';
      throw this.denied(NOBODY, name, unauthenticated(problem));
    }
    const principal = this.principalOf(found, secret, name);
    if (rule) this.permit(principal, name, rule);
    return principal;
  }

  /** For the bearer of a token that this key asked for. */
  async admitFor(id: string, name: string): Promise<Principal> {
    if (id === ROOT_KEY_ID) return this.root;
    const found = await this.keys.present({ id });
    if (found) return this.principalOf(found, '', name);
    throw this.denied(NOBODY, name, new Denial('unauthenticated', "the token's key has ended"));
  }

  /** The platform itself, doing for a project what one of its sandboxes was set up to have done. */
  platformIn(project: string): Principal {
    return {
      keyId: PLATFORM_ID,
      project,
      scopes: ['sandboxes'],
      sandboxId: null,
      expiresAt: null,
      secret: '',
      quota: async () => (await this.projects.get(project)).quota,
    };
  }

  permit(principal: Principal, name: string, rule: Rule): void {
    try {
      permit(principal, name, rule);
    } catch (error) {
      throw this.denied(principal, name, error);
    }
  }

  /** Whether a key that was admitted earlier still works. */
  async stillAdmits(keyId: string): Promise<boolean> {
    if (keyId === ROOT_KEY_ID) return true;
    const key = await this.keys.find(keyId);
    return key !== null && endOf(key) === undefined;
  }

  /** Returns whether the error was a denial. */
  noteIfDenied(
    { project, keyId }: Actor,
    operation: string,
    target: string | null,
    error: unknown,
  ) {
    if (!(error instanceof Denial || hasCode(error, 'quota_exceeded'))) return false;
    const { code: outcome, message: detail } = OffshootError.from(error);
    this.audit.add({ project, keyId, kind: 'denial', operation, target, outcome, detail });
    return true;
  }

  private principalOf({ key, quota, inRate }: Presented, secret: string, name: string): Principal {
    const { id: keyId, project, scopes, sandboxId, expiresAt } = key;
    const principal = {
      keyId,
      project,
      scopes,
      sandboxId,
      expiresAt,
      secret,
      quota: () => Promise.resolve(quota),
    };
    const end = endOf(key);
    if (end)
      throw this.denied(principal, name, new Denial('unauthenticated', `the API key ${end}`));
    if (inRate) return principal;
    const message = `project ${project} may make ${quota.requestsPerSecond} requests a second`;
    throw this.denied(principal, name, new Denial('limit_exceeded', message));
  }

  private denied(actor: Actor, name: string, error: unknown): unknown {
    this.noteIfDenied(actor, name, null, error);
    return error;
  }
}
