import { OffshootError, type Quota } from '@offshoot/contracts';
import type { Audit } from './audit';
import type { Guard } from './guard';
import { projectOf, type Aim, type Principal } from './principal';
import type { Projects } from './projects';
import type { Rule } from './rules';
import type { Spending } from './spending';

/** The fields of a request or a result that the audit log shows. Commands and data are not among them. */
type Shown = Partial<Record<'id' | 'name' | 'template' | 'image' | 'as', string>> &
  Partial<Record<'path' | 'from' | 'to' | 'commandId' | 'signal', string | number | null>> & {
    port?: number;
    public?: boolean;
    count?: number;
    secrets?: string[];
    network?: object;
    limits?: object;
  };

const DETAILS = [
  ...['template', 'image', 'name', 'as', 'path', 'from', 'to'],
  ...['commandId', 'signal', 'port', 'public', 'count'],
  ...['secrets', 'network', 'limits'],
] as const;

function detailOf(request: Shown): string | null {
  const shown = (value: unknown) => (typeof value === 'string' ? value : JSON.stringify(value));
  const given = DETAILS.filter((field) => request[field] !== undefined);
  return given.map((field) => `${field}=${shown(request[field])}`).join(' ') || null;
}

/** One request of an admitted key. */
export interface Errand {
  principal: Principal;
  name: string;
  rule: Rule;
  request: Aim & Shown;
}

/** Lets a request through to what its key reaches and its quota allows, and enters it in the audit log. */
export class Clearance {
  constructor(
    private readonly guard: Guard,
    private readonly projects: Projects,
    private readonly spending: Spending,
    private readonly audit: Audit,
  ) {}

  /** The project that the request acts for. */
  async projectOf({ principal, name, request }: Errand): Promise<string> {
    try {
      const project = projectOf(principal, request);
      if (project !== principal.project) await this.projects.get(project);
      return project;
    } catch (error) {
      this.guard.noteIfDenied(principal, name, request.id ?? request.project ?? null, error);
      throw error;
    }
  }

  /** `work` gets the quota if it starts guests. */
  async carryOut<T>(errand: Errand, work: (quota?: Quota) => Promise<T>): Promise<T> {
    const { principal, name: operation, rule, request } = errand;
    const { project, keyId } = principal;
    const asked = request.id ?? request.name ?? null;
    const note = (outcome: string, target: string | null) => {
      const { audit: kind } = rule;
      if (!kind) return;
      this.audit.add({
        project,
        kind,
        keyId,
        operation,
        target,
        outcome,
        detail: detailOf(request),
      });
    };
    try {
      const quota = (rule.starts ?? rule.stores) && (await principal.quota());
      if (quota) await this.spending.require(project, rule, quota);
      const result = await work(rule.starts && quota);
      note('ok', asked ?? (result as Shown | undefined)?.id ?? null);
      return result;
    } catch (error) {
      const wasDenied = this.guard.noteIfDenied(principal, operation, asked, error);
      if (!wasDenied) note(OffshootError.from(error).code, asked);
      throw error;
    }
  }
}
