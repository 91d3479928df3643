import { noSuch, OffshootError, type Quota, type Scope } from '@offshoot/contracts';
import type { Rule } from './rules';

export const ROOT_KEY_ID = 'root';

/** Whoever sent a good key. */
export interface Principal {
  keyId: string;
  project: string;
  scopes: readonly string[];
  /** The only sandbox that the key reaches. */
  sandboxId: string | null;
  expiresAt: string | null;
  secret: string;
  quota(): Promise<Quota>;
}

/** The fields by which a request says what it is about. */
export interface Aim {
  id?: string;
  project?: string;
  allProjects?: boolean;
}

/** Who may change a thing may see it. */
const WITH_READ = ['read', 'exec', 'sandboxes', 'templates', 'secrets'];

export const holds = ({ scopes }: Pick<Principal, 'scopes'>, scope: string): boolean =>
  scope === 'read' ? WITH_READ.some((each) => scopes.includes(each)) : scopes.includes(scope);

/** A refusal for the audit log, which says so whatever its code. */
export class Denial extends OffshootError {}

function requireScope(principal: Principal, scope: Scope, what: string): void {
  if (holds(principal, scope)) return;
  const has = principal.scopes.join(', ');
  throw new Denial('permission_denied', `${what} needs the scope "${scope}"; this key has ${has}`);
}

/** Refuses what the key may never do, whatever the request says. */
export function permit(principal: Principal, name: string, rule: Rule): void {
  requireScope(principal, rule.scope, name);
  if (rule.also) requireScope(principal, rule.also, name);
  if (principal.sandboxId !== null && !rule.narrow) {
    const message = `this key reaches sandbox ${principal.sandboxId} alone, and cannot use ${name}`;
    throw new Denial('permission_denied', message);
  }
}

/** The project that a request acts for. What a key cannot reach does not exist, as far as it is told. */
export function projectOf(principal: Principal, aim: Aim): string {
  const { id, project = principal.project, allProjects } = aim;
  if (principal.sandboxId !== null && id !== principal.sandboxId) {
    throw new Denial('not_found', noSuch('sandbox', id).message);
  }
  if (allProjects) requireScope(principal, 'operator', '"allProjects"');
  if (project !== principal.project && !holds(principal, 'operator')) {
    throw new Denial('not_found', noSuch('project', project).message);
  }
  return project;
}
