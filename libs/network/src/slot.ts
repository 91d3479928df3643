import { randomInt } from 'node:crypto';
import { open, readFile, stat, type FileHandle } from 'node:fs/promises';
import type { Duplex } from 'node:stream';
import { KeyedQueue } from '@offshoot/service';
import { TAP } from '@offshoot/vmm';
import { HOST, linkName, ROUTER, ROUTER_MAC, slotAddress, UPLINK } from './addresses';
import type { Reach } from './reach';
import { slotRules, type ServicePorts } from './rule-sets';
import { run } from './run';

const LINK_ATTEMPTS = 20;
/** In seconds of traffic at the limit. */
const BURST_SHARE = 0.05;

export interface Credentials {
  /** `secrets` are the parts of `value` that no answer may show. */
  headers: { name: string; value: string; secrets: string[]; httpsOnly: boolean }[];
  /** For the host, from an authority that the guest trusts. */
  cert: string;
  key: string;
}

/** The secrets of one guest. */
export interface Broker {
  /** The patterns of the hosts that they are bound to. */
  hosts(): Promise<string[]>;
  credentials(host: string): Promise<Credentials | null>;
}

/** The rules come first, and forwarding last, so no packet ever passes unjudged. */
const WIRE = `set -e; nft -f -; ip -batch - <<END
link set ${TAP} address ${ROUTER_MAC}
address add ${ROUTER}/30 dev ${TAP}
address add $1 peer ${HOST} dev ${UPLINK}
link set ${UPLINK} up
route add default via ${HOST}
END
echo 1 >/proc/sys/net/ipv4/ip_forward`;

/**
 * One VMM's network namespace, wired to the host. The namespace, and with it the link and the rules,
 * end with the VMM, so there is nothing to free and no slot is used twice.
 */
export class Slot {
  broker: Broker | undefined;
  /** What the guest has open to this process, each with whether a policy allows it. */
  readonly connections = new Map<Duplex, (reach: Reach) => boolean>();
  /** Its questions that the resolver has yet to answer. */
  questions = 0;
  private number = 0;
  private rules: string | undefined;
  /** Undefined after an adoption. */
  private bytesPerSecond: number | null | undefined = null;
  private readonly turns = new KeyedQueue();
  private closed = false;

  private constructor(
    private readonly namespace: FileHandle,
    private readonly pid: number,
    private readonly ports: ServicePorts,
    public reach: Reach,
  ) {}

  /** Holding the namespace open keeps a reused process id from leading us into another. */
  static async of(pid: number, ports: ServicePorts, reach: Reach): Promise<Slot> {
    const namespace = await open(`/proc/${pid}/ns/net`);
    const [theirs, ours] = await Promise.all([namespace.stat(), stat('/proc/self/ns/net')]);
    if (theirs.ino !== ours.ino) return new Slot(namespace, pid, ports, reach);
    await namespace.close();
    throw new Error('the VMM has no network namespace of its own');
  }

  /** What the host sees as the guest's address. */
  get address(): string {
    return slotAddress(this.number);
  }

  /** The kernel refuses a link's name that is taken, so the nodes of a machine need not agree on any. */
  async wire(): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      this.number = randomInt(2, 0xffff);
      const link = linkName(this.number);
      const commands = [
        `link add ${link} type veth peer name ${UPLINK} netns ${this.path}`,
        `address add ${HOST} peer ${this.address} dev ${link}`,
        `link set ${link} addrgenmode none`,
        `link set ${link} up`,
      ];
      try {
        await run(['ip', '-batch', '-'], commands.join('\n'));
        break;
      } catch (error) {
        if (!/File exists/.test((error as Error).message) || attempt === LINK_ATTEMPTS) throw error;
      }
    }
    const rules = slotRules(this.reach, this.address, this.ports);
    await this.inside(['sh', '-c', WIRE, 'wire', this.address], rules);
    this.rules = rules;
  }

  /** Takes over a slot that an earlier process wired. False if it never was. `enforce` must follow. */
  async rejoin(): Promise<boolean> {
    const listing = await this.inside(['ip', '-4', '-oneline', 'address']);
    const [, high, low] = /\binet 240\.111\.(\d+)\.(\d+) peer/.exec(listing) ?? [];
    this.number = 256 * Number(high) + Number(low);
    this.bytesPerSecond = undefined;
    return low !== undefined;
  }

  /** It costs nothing if the slot has these rules already. After a failure it has the old ones. */
  enforce(reach: Reach): Promise<void> {
    return this.turns.run('change', async () => {
      const rules = slotRules(reach, this.address, this.ports);
      if (rules !== this.rules) await this.inside(['nft', '-f', '-'], rules);
      [this.rules, this.reach] = [rules, reach];
      for (const [connection, isAllowed] of this.connections) {
        if (!isAllowed(reach)) connection.destroy();
      }
    });
  }

  /** In each direction. */
  limit(bytesPerSecond: number | null): Promise<void> {
    return this.turns.run('change', async () => {
      if (bytesPerSecond === this.bytesPerSecond) return;
      this.bytesPerSecond = undefined;
      const burst = Math.max(0x20000, Math.ceil((bytesPerSecond ?? 0) * BURST_SHARE));
      const queue =
        bytesPerSecond === null
          ? 'pfifo'
          : `tbf rate ${bytesPerSecond}bps burst ${burst} latency 100ms`;
      const commands = [TAP, UPLINK].map((link) => `qdisc replace dev ${link} root ${queue}`);
      await this.inside(['tc', '-batch', '-'], commands.join('\n'));
      this.bytesPerSecond = bytesPerSecond;
    });
  }

  /** As the guest counts them, since its VMM started. */
  async traffic(): Promise<{ receivedBytes: number; sentBytes: number }> {
    const text = await readFile(`/proc/${this.pid}/net/dev`, 'utf8');
    const fields = new RegExp(`${TAP}: *(.*)`).exec(text)?.[1]?.split(/ +/) ?? [];
    return { sentBytes: Number(fields[0] ?? 0), receivedBytes: Number(fields[8] ?? 0) };
  }

  /** Waits for a change under way: the descriptor's number could next name another namespace. */
  close(): Promise<void> {
    this.closed = true;
    for (const connection of this.connections.keys()) connection.destroy();
    return this.turns.run('change', () => this.namespace.close());
  }

  private get path(): string {
    return `/proc/${process.pid}/fd/${this.namespace.fd}`;
  }

  private inside(argv: string[], input?: string): Promise<string> {
    if (this.closed) throw new Error('the VMM has ended');
    return run(['nsenter', `--net=${this.path}`, ...argv], input);
  }
}
