import type { Bus } from '@offshoot/bus';
import {
  meteringCalls,
  MIB,
  OffshootError,
  parseUsd,
  schedulerCalls,
  snapshotStoreCalls,
  type Project,
  type Quota,
  type ResultOf,
} from '@offshoot/contracts';
import { allEnded } from '@offshoot/service';
import pLimit from 'p-limit';
import type { Audit } from './audit';
import type { Rule } from './rules';

const PROJECTS_AT_ONCE = 8;

/** Holds projects to their budgets and their storage quotas. The scheduler holds them to the rest. */
export class Spending {
  constructor(
    private readonly bus: Pick<Bus, 'call'>,
    private readonly audit: Audit,
  ) {}

  async used(project: string): Promise<ResultOf<'quota.get'>['used']> {
    const [guests, bytes, { usd }] = await Promise.all([
      this.bus.call(schedulerCalls.inUse, { project }),
      this.storedBytes(project),
      this.bus.call(meteringCalls.spent, { project }),
    ]);
    return { ...guests, storageMib: Math.ceil((bytes / MIB) * 100) / 100, spentUsd: usd };
  }

  async require(project: string, { starts, stores }: Partial<Rule>, quota: Quota): Promise<void> {
    const [spent, full] = await Promise.all([
      starts && this.spentBudget(project, quota),
      stores && this.fullStorage(project, quota),
    ]);
    const refusal = spent ?? full;
    if (refusal) throw new OffshootError('quota_exceeded', refusal);
  }

  /** Pauses the sandboxes of each project whose budget is spent. Replicas may do so at once. */
  async enforce(projects: Project[]): Promise<void> {
    const limit = pLimit(PROJECTS_AT_ONCE);
    const budgeted = projects.filter(({ quota }) => quota.budgetUsd !== null);
    await allEnded(budgeted.map((project) => limit(() => this.pauseIfSpent(project))));
  }

  private async pauseIfSpent({ name: project, quota }: Project): Promise<void> {
    const { runningSandboxes } = await this.bus.call(schedulerCalls.inUse, { project });
    const cause = runningSandboxes > 0 && (await this.spentBudget(project, quota));
    if (!cause) return;
    const { paused } = await this.bus.call(schedulerCalls.pauseProject, { project, cause });
    for (const target of paused) {
      const operation = 'sandbox.pause';
      this.audit.add({ project, kind: 'resource', keyId: null, operation, target, detail: cause });
    }
  }

  private async spentBudget(project: string, { budgetUsd }: Quota): Promise<string | undefined> {
    if (budgetUsd === null) return undefined;
    const { usd } = await this.bus.call(meteringCalls.spent, { project });
    if (parseUsd(usd) < parseUsd(budgetUsd)) return undefined;
    return `project ${project} has spent its budget of $${budgetUsd} for this month`;
  }

  private async fullStorage(project: string, { storageMib }: Quota): Promise<string | undefined> {
    if (storageMib === null) return undefined;
    const bytes = await this.storedBytes(project);
    if (bytes < storageMib * MIB) return undefined;
    const facts = `it stores ${Math.ceil(bytes / MIB)}; delete some templates or sandboxes`;
    return `the quota "storageMib" of project ${project} is ${storageMib}: ${facts}`;
  }

  private async storedBytes(project: string): Promise<number> {
    return (await this.bus.call(snapshotStoreCalls.storage, { only: project }))[0]?.bytes ?? 0;
  }
}
