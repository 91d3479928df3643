import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer, type AddressInfo, type Socket } from 'node:net';
import { HOST } from './addresses';
import { EgressProxy } from './egress-proxy';
import { resolve, type Ask } from './resolver';
import type { ServicePorts } from './rule-sets';
import type { Slot } from './slot';
import { messagesOf, withLength } from './upstream-dns';

/** Of one guest, to this process. */
const MAX_CONNECTIONS = 256;
const DNS_IDLE_MS = 10_000;

/** Serves guests at the host's address. A slot gives its guest's packets its own address, so that tells whose they are. */
export async function listen(slotAt: (address: string) => Slot | undefined, ask: Ask) {
  const proxy = new EgressProxy(ask);

  async function overTcp(take: (slot: Slot, client: Socket) => Promise<void> | void) {
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => {
      client.on('error', () => client.destroy());
      const slot = slotAt(client.remoteAddress ?? '');
      if (!slot || slot.connections.size >= MAX_CONNECTIONS) return void client.resetAndDestroy();
      slot.connections.set(client, ({ policy }) => policy.mode !== 'off');
      client.once('close', () => slot.connections.delete(client));
      // A broken connection is all that the guest can be told.
      Promise.resolve(take(slot, client)).catch(() => client.destroy());
    });
    await once(server.listen(0, HOST).unref(), 'listening');
    return (server.address() as AddressInfo).port;
  }

  const udp = createSocket('udp4', (query, { address, port }) => {
    const slot = slotAt(address);
    if (!slot || port === 0) return;
    void resolve(slot, query, 'udp', ask).then(
      (reply) => reply && udp.send(reply, port, address, () => undefined),
    );
  });
  await once(udp.bind(0, HOST).unref(), 'listening');

  const ports: ServicePorts = {
    dnsUdp: udp.address().port,
    dnsTcp: await overTcp(async (slot, client) => {
      client.setTimeout(DNS_IDLE_MS, () => client.destroy());
      for await (const query of messagesOf(client)) {
        const reply = await resolve(slot, query, 'tcp', ask);
        if (!reply) break;
        await new Promise((written) => client.write(withLength(reply), written));
      }
    }),
    http: await overTcp((slot, client) => proxy.takePlain(slot, client)),
    https: await overTcp((slot, client) => proxy.takeSecure(slot, client)),
  };
  return ports;
}
