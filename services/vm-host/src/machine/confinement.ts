import { isBrokered, MIB, OffshootError, UNCONFINED, type Confines } from '@offshoot/contracts';
import type { Broker, Network, Slot } from '@offshoot/network';
import type { Vm } from '@offshoot/vmm';

/** What a node has for its guests' traffic. */
export type Uplink =
  | { network: Network; brokerOf(sandboxId: string): Broker; offline?: undefined }
  | { network?: undefined; offline: string };

/** Whose guest it is, and what it is held to. */
export interface Terms {
  sandboxId: string;
  confines: Confines;
}

const bytes = (mib: number | null) => (mib === null ? null : mib * MIB);

/** Throws if this node could not hold a guest to these terms. Another node may. */
export function requireMeans(uplink: Uplink, confines: Confines): void {
  const { network, limits, secrets, headers } = confines;
  const refuse = (what: string) => new OffshootError('incompatible', what);
  if (limits.cpuPercent !== null && process.getuid?.() !== 0) {
    throw refuse('limits.cpuPercent: the node does not run as root');
  }
  if (uplink.network) return void uplink.network.reachOf(network);
  const field =
    (secrets.length > 0 && 'secrets') ||
    (headers !== null && 'headers') ||
    (network.allow.length > 0 && 'network.allow');
  if (field) throw refuse(`${field}: the node's guests have no network: ${uplink.offline}`);
}

/** Holds one guest to its network policy and its limits, from outside it. */
export class Confinement {
  readonly slot: Slot | undefined;
  /** What each limit was last set to, as JSON. A step that would change nothing is left out. */
  private readonly applied = new Map<string, string>();

  /** Unless it is `pristine`, its VMM may have limits already. */
  constructor(
    private readonly uplink: Uplink,
    private readonly vm: Vm,
    private readonly drives: number,
    pristine: { cpu: boolean; drives: boolean },
    public confines = UNCONFINED,
  ) {
    this.slot = uplink.network?.slotOf(vm);
    if (pristine.cpu || process.getuid?.() !== 0) this.applied.set('cpu', '[null]');
    if (pristine.drives) this.applied.set('drives', '[null,null]');
  }

  get isThrottled(): boolean {
    return this.applied.get('drives') !== '[null,null]';
  }

  /** Has the proxy add the sandbox's secrets to its requests. */
  broker(sandboxId: string, confines: Confines): void {
    const { uplink, slot } = this;
    if (uplink.network && slot && isBrokered(confines)) slot.broker ??= uplink.brokerOf(sandboxId);
  }

  /** Comes before the guest runs at all. */
  async enforceNetwork({ sandboxId, confines }: Terms): Promise<void> {
    const { uplink, slot } = this;
    if (!uplink.network || !slot) return;
    this.broker(sandboxId, confines);
    await Promise.all([
      slot.enforce(uplink.network.reachOf(confines.network)),
      slot.limit(bytes(confines.limits.networkMibPerSecond)),
    ]);
  }

  /** Needs a guest in the VMM. */
  async enforceLimits({ confines }: Terms): Promise<void> {
    const { cpuPercent, diskMibPerSecond, diskIops } = confines.limits;
    const rates = { bytesPerSecond: bytes(diskMibPerSecond), operationsPerSecond: diskIops };
    await this.set('drives', [diskMibPerSecond, diskIops], () =>
      this.vm.limitDrives(rates, this.drives),
    );
    await this.set('cpu', [cpuPercent], () => this.vm.limitCpu(cpuPercent));
    this.confines = confines;
  }

  private async set(name: string, values: (number | null)[], apply: () => Promise<void>) {
    const wanted = JSON.stringify(values);
    if (this.applied.get(name) === wanted) return;
    this.applied.delete(name);
    await apply();
    this.applied.set(name, wanted);
  }
}
