import { Network, networkObstacle } from '@offshoot/network';
import { UnusableError } from '@offshoot/service';
import type { VmmDriver } from '@offshoot/vmm';
import type { Uplink } from '../machine/confinement';
import type { Context } from '../open-host';
import { brokerOf } from './broker';

const hostsOf = (urls: string) =>
  urls
    .split(',')
    .map((url) => new URL(url.includes('://') ? url : `nats://${url.trim()}`).hostname);

/** Gives the node's guests a way out, if it may and can. */
export async function openUplink({ settings, bus, log }: Context): Promise<Uplink> {
  const wanted = settings.OFFSHOOT_NETWORK;
  if (wanted === 'off') return { offline: 'OFFSHOOT_NETWORK is off' };
  try {
    const obstacle = await networkObstacle();
    if (obstacle) throw new Error(obstacle);
    const network = await Network.open({
      opened: settings.OFFSHOOT_NETWORK_ALLOW,
      closed: settings.OFFSHOOT_NETWORK_DENY,
      controlHosts: hostsOf(settings.OFFSHOOT_NATS_URL),
      dnsServers: settings.OFFSHOOT_DNS_SERVERS,
      log,
    });
    return { network, brokerOf: (sandboxId) => brokerOf(bus, sandboxId) };
  } catch (cause) {
    const offline = (cause as Error).message;
    if (wanted === 'on')
      throw new UnusableError(`guests can have no network: ${offline}`, { cause });
    log.warn(`guests have no network: ${offline}`);
    return { offline };
  }
}

/** Spawns VMMs that are connected already, so that a pool holds network slots too. */
export const wired = (driver: VmmDriver, { network }: Uplink): Pick<VmmDriver, 'spawn'> => ({
  async spawn(shape, purpose) {
    const vm = await driver.spawn(shape, purpose);
    await network?.wire(vm).catch(async (error: unknown) => {
      await vm.destroy();
      throw error;
    });
    return vm;
  },
});
