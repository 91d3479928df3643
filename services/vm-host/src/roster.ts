import { OffshootError, type Lease, type MachineStatus } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { detached, type Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import type { Poll } from './idle/attendance';
import type { Machine } from './machine/machine';

/** Only requests still in flight need a fence, so the most recent endings are plenty. */
const ENDINGS_KEPT = 50_000;
const MAX_CAUSE_LENGTH = 600;
const PING_INTERVAL_MS = 60_000;
const PING_DEADLINE_MS = 120_000;

export interface Tenant extends Lease {
  project: string;
  /** Of the sandbox's record, when its confines were last changed. */
  sequence?: number;
  machine: Machine;
}

type Ending = { epoch: number; status: MachineStatus };

export const gone = (
  cause: string,
  at: string | null = new Date().toISOString(),
): MachineStatus => ({
  state: 'gone',
  // Of a long cause, the start says how the VMM ended, and the end holds its last words.
  cause:
    cause.length > MAX_CAUSE_LENGTH ? `${cause.slice(0, 100)} ... ${cause.slice(-490)}` : cause,
  at,
});

/** Which sandboxes run here and under which epoch, and how the others ended. */
export class Roster {
  /** Changes to one sandbox take turns here. */
  readonly turns = new KeyedQueue();
  private readonly tenants = new Map<string, Tenant>();
  private readonly clearing = new Set<Promise<void>>();
  private readonly endings = new LRUCache<string, Ending>({ max: ENDINGS_KEPT });
  /** The epoch in which each poll had nothing to read when its guest was parked. */
  private readonly quiet = new LRUCache<string, number>({ max: ENDINGS_KEPT });

  /** Runs when a guest has crashed or hung, before anybody hears of it. */
  salvage: (tenant: Tenant) => Promise<void> = () => Promise.resolve();

  /** `onLost` hears of a guest that ended unasked. */
  constructor(
    private readonly log: Logger,
    private readonly onLost: (sandboxId: string) => void,
  ) {}

  get size(): number {
    return this.tenants.size;
  }

  all(): Tenant[] {
    return [...this.tenants.values()];
  }

  find(sandboxId: string): Tenant | undefined {
    return this.tenants.get(sandboxId);
  }

  /** The tenant under exactly this lease. */
  require({ sandboxId, epoch }: Lease): Tenant {
    const tenant = this.tenants.get(sandboxId);
    if (tenant?.epoch === epoch) return tenant;
    throw new OffshootError('wrong_state', `sandbox ${sandboxId} no longer runs on its node`);
  }

  /** Refuses a lease that has ended, or that a later one has replaced. */
  checkFresh({ sandboxId, epoch }: Lease): void {
    const ended = this.endings.get(sandboxId)?.epoch ?? -1;
    if (epoch <= ended || epoch < (this.tenants.get(sandboxId)?.epoch ?? 0)) {
      throw new OffshootError('wrong_state', `epoch ${epoch} of sandbox ${sandboxId} is stale`);
    }
  }

  add(tenant: Tenant): void {
    this.tenants.set(tenant.sandboxId, tenant);
    detached(() => this.watch(tenant));
  }

  /**
   * Ends a tenant, in its turn. `status` is what the scheduler is told when it asks. The VMM is killed
   * at once, so a reply need not wait until all that it held is free.
   */
  async end(tenant: Tenant, status: MachineStatus | string): Promise<void> {
    if (this.tenants.get(tenant.sandboxId) !== tenant) return;
    this.tenants.delete(tenant.sandboxId);
    this.fence(tenant, typeof status === 'string' ? gone(status) : status);
    const clearing = tenant.machine.destroy().finally(() => this.clearing.delete(clearing));
    this.clearing.add(clearing);
    await clearing;
  }

  /** Waits until all that ended tenants held is free. */
  async cleared(): Promise<void> {
    await Promise.all(this.clearing);
  }

  /** Ends a tenant that nobody asked to end. */
  lose(tenant: Tenant, cause: string, { salvages = true } = {}): Promise<void> {
    return this.turns.run(tenant.sandboxId, async () => {
      if (this.tenants.get(tenant.sandboxId) !== tenant) return;
      this.log.warn({ sandboxId: tenant.sandboxId, cause }, 'sandbox lost');
      if (salvages) {
        tenant.machine.kill();
        await this.salvage(tenant).catch((err: unknown) => {
          this.log.warn({ err, sandboxId: tenant.sandboxId }, 'its volumes could not be saved');
          cause = `its volumes could not be saved, after ${cause}`;
        });
      }
      await this.end(tenant, cause);
      this.onLost(tenant.sandboxId);
    });
  }

  /** Like `lose`, but the VMM is killed before this returns, and not in the tenant's turn. */
  evict(tenant: Tenant, cause: string): Promise<void> {
    const lost = this.lose(tenant, cause, { salvages: false });
    tenant.machine.kill();
    return lost;
  }

  /** How a lease ended, if this process saw it end. */
  ending({ sandboxId, epoch }: Lease): MachineStatus | undefined {
    const ending = this.endings.get(sandboxId);
    return ending?.epoch === epoch ? ending.status : undefined;
  }

  /** Its guest is about to be parked, so the polls that wait now will have no news until it wakes. */
  noteQuiet({ sandboxId, epoch, project, machine }: Tenant): void {
    for (const { key } of machine.attendance.polls) {
      this.quiet.set(`${project} ${sandboxId} ${key}`, epoch);
    }
  }

  quietIn(project: string, sandboxId: string, poll: Poll): number | undefined {
    return this.quiet.get(`${project} ${sandboxId} ${poll.key}`);
  }

  /** Makes sure that this lease, and any earlier one, never starts. */
  fence({ sandboxId, epoch }: Lease, status: MachineStatus): void {
    const ended = this.endings.get(sandboxId)?.epoch ?? -1;
    if (epoch > ended) this.endings.set(sandboxId, { epoch, status });
  }

  private watch(tenant: Tenant): void {
    const { machine } = tenant;
    const deadlineMs = PING_DEADLINE_MS * machine.host.timeoutScale;
    const ping = () =>
      machine.guest.call('ping', {}, { deadlineMs }).catch((error: { code?: string }) => {
        // Any other failure is the guest's end, or a busy channel, and neither is a hang.
        if (error.code !== 'unresponsive') return;
        return this.lose(tenant, `the guest did not answer for ${deadlineMs / 1000} s`);
      });
    const pinger = setInterval(() => void ping(), PING_INTERVAL_MS).unref();
    void machine.vm.exited.then(async () => {
      clearInterval(pinger);
      if (this.find(tenant.sandboxId) === tenant)
        await this.lose(tenant, await machine.explainExit());
    });
  }
}
