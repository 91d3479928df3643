import { createHmac } from 'node:crypto';
import {
  DEFAULT_PROJECT,
  derivedId,
  noSuch,
  OffshootError,
  SCOPES,
  type ParsedRequestOf,
  type Scope,
} from '@offshoot/contracts';
import type { Context, OwnOperations } from '../dispatcher';
import type { Router } from '../router';
import type { Audit } from './audit';
import type { Keys } from './keys';
import { Denial, holds, type Principal } from './principal';
import type { Projects } from './projects';
import type { Spending } from './spending';

const USUAL_SCOPES: Scope[] = ['read', 'exec', 'sandboxes', 'templates'];
const NARROW_SCOPES: Scope[] = ['read', 'exec', 'sandboxes'];

/** A retry works the secret out again, so that it is stored nowhere. */
function secretOf({ principal, operationId }: Context): string {
  const mac = createHmac('sha256', principal.secret).update(`key ${operationId}`);
  return `e2b_${mac.digest('hex').slice(0, 40)}`;
}

/** No key makes or revokes a key that can do more than itself. */
function requireAll(principal: Principal, scopes: readonly string[], verb: string): void {
  const lacking = scopes.find((scope) => !holds(principal, scope));
  if (lacking === undefined) return;
  const message = `this key lacks the scope "${lacking}", and cannot ${verb} a key that has it`;
  throw new Denial('permission_denied', message);
}

function scopesOf({ scopes, sandboxId }: ParsedRequestOf<'key.create'>, project: string): Scope[] {
  const wanted = scopes ?? (sandboxId === undefined ? USUAL_SCOPES : ['exec']);
  const refuse = (why: string) => new OffshootError('invalid_request', `scopes: ${why}`);
  if (sandboxId !== undefined && wanted.some((scope) => !NARROW_SCOPES.includes(scope))) {
    throw refuse(`a key for one sandbox can have only ${NARROW_SCOPES.join(', ')}`);
  }
  if (wanted.includes('operator') && project !== DEFAULT_PROJECT) {
    throw refuse(`only a key of the project ${DEFAULT_PROJECT} can have "operator"`);
  }
  return SCOPES.filter((scope) => wanted.includes(scope));
}

function expiryOf({ expiresInMs }: ParsedRequestOf<'key.create'>, principal: Principal) {
  if (expiresInMs === undefined) return principal.expiresAt;
  const expiresAt = new Date(Date.now() + expiresInMs).toISOString();
  if (principal.expiresAt === null || expiresAt <= principal.expiresAt) return expiresAt;
  const message = `this key expires at ${principal.expiresAt}, and cannot make one that outlasts it`;
  throw new Denial('permission_denied', message);
}

interface Parts {
  projects: Projects;
  keys: Keys;
  audit: Audit;
  spending: Spending;
  router: Router;
}

/** Projects, quotas, keys and the audit log, as the API offers them. */
export const accessOperations = ({ projects, keys, audit, spending, router }: Parts) =>
  ({
    'project.create': (request, { principal, operationId }) =>
      projects.create(request, principal.keyId, operationId),
    'project.list': async (_request, { principal, project }) => ({
      projects: holds(principal, 'operator') ? await projects.all() : [await projects.get(project)],
    }),
    async 'quota.get'(_request, { project }) {
      const [{ quota }, used] = await Promise.all([projects.get(project), spending.used(project)]);
      return { project, quota, used };
    },
    'quota.set'(request, { principal, project }) {
      const change = { ...request };
      delete change.project;
      return projects.setQuota(project, change, principal.keyId);
    },
    async 'key.create'(request, context) {
      const { principal, project, operationId } = context;
      const { name = null, sandboxId = null } = request;
      const scopes = scopesOf(request, project);
      requireAll(principal, scopes, 'make');
      const expiresAt = expiryOf(request, principal);
      if (sandboxId !== null) await router.find(project, sandboxId);
      const secret = secretOf(context);
      const key = {
        id: derivedId(operationId, 'key'),
        project,
        name,
        scopes,
        sandboxId,
        hint: secret.slice(-4),
        createdBy: principal.keyId,
        createdAt: new Date().toISOString(),
        expiresAt,
        revokedAt: null,
      };
      return { ...(await keys.add(key, secret)), secret };
    },
    'key.list': (request, { project }) => keys.list(project, request),
    async 'key.revoke'({ id }, { principal }) {
      const key = await keys.find(id);
      if (!key) throw noSuch('key', id);
      if (key.project !== principal.project && !holds(principal, 'operator')) {
        throw new Denial('not_found', noSuch('key', id).message);
      }
      requireAll(principal, key.scopes, 'revoke');
      return keys.revoke(id, principal.keyId);
    },
    'audit.list': (request, { project }) => audit.list(project, request),
  }) satisfies Partial<OwnOperations>;
