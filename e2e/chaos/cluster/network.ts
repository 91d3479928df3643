import { writeFile } from 'node:fs/promises';
import { run } from './shell';

/** The control plane is on subnet 0, and the node in slot N on subnet N. */
export const addressOf = (subnet: number) => `10.77.${subnet}.2`;
const routerOf = (subnet: number) => `10.77.${subnet}.1`;
export const CONTROL_ADDRESS = addressOf(0);
/** Its own address lets a link be cut to NATS alone. */
export const NATS_ADDRESS = '10.77.0.3';

/**
 * A router in a network namespace, with a link to the control plane and to each node, and to
 * nothing else. Packets are dropped there, so that neither end is told.
 */
export class Network {
  private constructor(private readonly namespaceFile: string) {}

  /** This process's namespace, which must be the run's own, becomes the control plane's. */
  static async create(namespaceFile: string): Promise<Network> {
    await writeFile(namespaceFile, '');
    const forward = 'echo 1 >/proc/sys/net/ipv4/ip_forward';
    await run('unshare', `--net=${namespaceFile}`, 'sh', '-c', forward);
    const network = new Network(namespaceFile);
    await network.ip('route add blackhole default');
    await network.plug(0, process.pid);
    await run('ip', 'address', 'add', `${NATS_ADDRESS}/24`, 'dev', 'eth0');
    return network;
  }

  /** Links the network namespace of a process to the router. */
  async plug(subnet: number, pid: number): Promise<void> {
    await this.ip(`link add link${subnet} type veth peer name eth0 netns ${pid}`);
    await this.ip(`address add ${routerOf(subnet)}/24 dev link${subnet}`);
    await this.ip(`link set link${subnet} up`);
    for (const command of [
      'link set lo up',
      `address add ${addressOf(subnet)}/24 dev eth0`,
      'link set eth0 up',
      `route add default via ${routerOf(subnet)}`,
    ]) {
      await run('nsenter', '--target', `${pid}`, '--net', 'ip', ...command.split(' '));
    }
  }

  async unplug(subnet: number): Promise<void> {
    await this.ip(`link delete link${subnet}`);
  }

  /** Drops all between `address` and each of `others`, until the returned function is called. */
  async cut(address: string, others: string[]): Promise<() => Promise<void>> {
    const rules = others.flatMap((other) => [
      `from ${address} to ${other} blackhole`,
      `from ${other} to ${address} blackhole`,
    ]);
    const apply = async (verb: string) => {
      for (const rule of rules) await this.ip(`rule ${verb} ${rule}`);
    };
    await apply('add');
    return () => apply('delete');
  }

  private ip(command: string): Promise<string> {
    return run('nsenter', `--net=${this.namespaceFile}`, 'ip', ...command.split(' '));
  }
}
