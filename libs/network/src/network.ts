import { getServers } from 'node:dns';
import { lookup } from 'node:dns/promises';
import { networkInterfaces } from 'node:os';
import { OffshootError, OPEN_NETWORK, type NetworkPolicy } from '@offshoot/contracts';
import { repeat } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Vm } from '@offshoot/vmm';
import { rangesOf } from './addresses';
import { installRules, prepareHost } from './host';
import { listen } from './listeners';
import { Reach, type Bounds } from './reach';
import type { ServicePorts } from './rule-sets';
import { Slot } from './slot';
import { ask, parseServer } from './upstream-dns';

const UPKEEP_MS = 30_000;

export interface NetworkOptions {
  /** Private ranges that guests may reach. */
  opened: string[];
  /** Ranges that they may not, whatever their policies say. */
  closed: string[];
  /** The names or addresses of the control plane, which are closed too. */
  controlHosts: string[];
  /** By default the machine's own. */
  dnsServers?: string[];
  log: Logger;
}

type Process = Pick<Vm, 'pid' | 'exited'>;

async function boundsOf({ opened, closed, controlHosts }: NetworkOptions): Promise<Bounds> {
  const own = Object.values(networkInterfaces()).flatMap((addresses) => addresses ?? []);
  // One that does not resolve now is looked up again at the next upkeep.
  const control = await Promise.all(
    controlHosts.map((host) => lookup(host, { all: true, family: 4 }).catch(() => [])),
  );
  const addresses = new Set([...own, ...control.flat()].map(({ address }) => address));
  return { opened: rangesOf(opened), closed: rangesOf([...closed, ...addresses]) };
}

/** The way out for one node's guests. */
export class Network {
  private readonly slots = new WeakMap<Process, Slot>();

  private constructor(
    private bounds: Bounds,
    private readonly ports: ServicePorts,
    private readonly byAddress: Map<string, Slot>,
  ) {}

  static async open(options: NetworkOptions): Promise<Network> {
    await installRules();
    await prepareHost();
    const byAddress = new Map<string, Slot>();
    const servers = (options.dnsServers ?? getServers()).map(parseServer);
    const ports = await listen(
      (address) => byAddress.get(address),
      (question) => ask(servers, question),
    );
    const network = new Network(await boundsOf(options), ports, byAddress);
    repeat("the upkeep of the host's network", UPKEEP_MS, options.log, async () => {
      await prepareHost();
      network.bounds = await boundsOf(options);
    });
    return network;
  }

  /** Refuses a policy that allows what this node never would. */
  reachOf(policy: NetworkPolicy): Reach {
    const reach = this.boundedReach(policy);
    const futile = reach.futileEntry();
    if (futile === undefined) return reach;
    const message = `network.allow: ${futile} is private, or the cluster's own, and closed to every sandbox`;
    throw new OffshootError('permission_denied', message);
  }

  /** Connects a VMM that has no guest yet, with the default policy. */
  async wire(vm: Process): Promise<void> {
    const slot = await Slot.of(vm.pid, this.ports, this.boundedReach(OPEN_NETWORK));
    await this.enter(vm, slot, () => slot.wire().then(() => true));
  }

  /** Takes over the slot of a running guest, if it has one. */
  async adopt(vm: Process, policy: NetworkPolicy): Promise<void> {
    const slot = await Slot.of(vm.pid, this.ports, this.boundedReach(policy));
    await this.enter(vm, slot, async () => {
      if (!(await slot.rejoin())) return false;
      await slot.enforce(slot.reach);
      return true;
    });
  }

  slotOf(vm: Process): Slot | undefined {
    return this.slots.get(vm);
  }

  private boundedReach(policy: NetworkPolicy): Reach {
    return new Reach(policy, this.bounds);
  }

  private async enter(vm: Process, slot: Slot, setUp: () => Promise<boolean>): Promise<void> {
    let isWired = false;
    try {
      isWired = await setUp();
    } finally {
      if (!isWired) await slot.close();
    }
    if (!isWired) return;
    const { address } = slot;
    this.slots.set(vm, slot);
    this.byAddress.set(address, slot);
    void vm.exited.then(() => {
      // Until the namespace is let go, no other slot can have this address.
      this.byAddress.delete(address);
      return slot.close();
    });
  }
}
