import { DEFAULT_PROJECT, hasCode, OffshootError, SCOPES } from '@offshoot/contracts';
import { bearerCheck, bearerOf } from '@offshoot/service';
import type { Audit } from './audit';
import { endOf, type Keys } from './keys';
import { Denial, permit, ROOT_KEY_ID, type Principal } from './principal';
import type { Projects } from './projects';
import type { Rule } from './rules';

/** Anything else is wrong, and Redis need not be asked. */
const ISSUED = /^e2b_[0-9a-f]{40}$/;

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
    projects: Projects,
    private readonly audit: Audit,
  ) {
    this.isRoot = bearerCheck(rootKey);
    this.root = {
      ...{ keyId: ROOT_KEY_ID, project: DEFAULT_PROJECT, scopes: SCOPES },
      ...{ sandboxId: null, expiresAt: null, secret: rootKey },
      quota: async () => (await projects.get(DEFAULT_PROJECT)).quota,
    };
  }

  /** Checks the key, its project's rate, and the rule if there is one. */
  async admit(authorization: string | undefined, name: string, rule?: Rule): Promise<Principal> {
    if (this.isRoot(authorization)) return this.root;
    let actor = NOBODY;
    try {
      if (!authorization) throw unauthenticated('the request has no API key');
      const secret = bearerOf(authorization) ?? '';
      const found = ISSUED.test(secret) ? await this.keys.present(secret) : null;
      if (!found) throw unauthenticated('the API key is wrong');
      const { key, quota, inRate } = found;
      const { id: keyId, project, scopes, sandboxId, expiresAt } = key;
      actor = { project, keyId };
      const end = endOf(key);
      if (end) throw new Denial('unauthenticated', `the API key ${end}`);
      if (!inRate) {
        const limit = `${quota.requestsPerSecond} requests a second`;
        throw new Denial('limit_exceeded', `project ${project} may make ${limit}`);
      }
      const principal = {
        ...{ keyId, project, scopes, sandboxId, expiresAt, secret },
        quota: () => Promise.resolve(quota),
      };
      if (rule) permit(principal, name, rule);
      return principal;
    } catch (error) {
      this.noteIfDenied(actor, name, null, error);
      throw error;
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
}
