import type { Bus } from '@offshoot/bus';
import { EVENT_SUBJECT_PREFIX } from '@offshoot/contracts';
import type { Express } from 'express';
import { Events } from 'nats';
import type { Guard } from '../access/guard';
import type { Leashes } from '../access/leashes';
import { RULES } from '../access/rules';

const PULSE_MS = 10_000;
/** A reader that is further behind is cut off, and lists the sandboxes anew. */
const MAX_UNREAD_BYTES = 8 * 2 ** 20;

interface Parts {
  bus: Bus;
  guard: Guard;
  leashes: Leashes;
}

/** Sends a project's lifecycle events as they happen, one a line. Returns what ends all such streams. */
export function serveEvents(app: Express, { bus, guard, leashes }: Parts): () => void {
  const open = new Set<{ destroy(): unknown }>();
  const endAll = () => open.forEach((response) => response.destroy());
  // Events were missed meanwhile.
  void (async () => {
    for await (const { type } of bus.nats.status()) if (type === Events.Reconnect) endAll();
  })();

  app.get('/console/events', async (request, response) => {
    const authorization = request.get('authorization');
    const { project, keyId } = await guard.admit(
      authorization,
      'console.events',
      RULES['sandbox.list'],
    );
    if (response.destroyed) return;
    const write = (line: Uint8Array) => {
      if (response.writableLength > MAX_UNREAD_BYTES) response.destroy();
      else response.write(Buffer.concat([line, Buffer.from('\n')]));
    };
    response.writeHead(200, {
      'content-type': 'application/x-ndjson',
      'cache-control': 'no-store',
      'x-accel-buffering': 'no',
    });
    const subscription = bus.nats.subscribe(`${EVENT_SUBJECT_PREFIX}${project}.>`, {
      callback: (error, message) => (error ? void response.destroy() : write(message.data)),
    });
    const pulse = setInterval(write, PULSE_MS, new Uint8Array());
    open.add(response);
    response.once('close', () => {
      open.delete(response);
      clearInterval(pulse);
      subscription.unsubscribe();
    });
    leashes.hold(keyId, () => guard.stillAdmits(keyId), response);
    // The reader lists the sandboxes once it has the headers, and must miss nothing in between.
    await bus.nats.flush();
    response.flushHeaders();
  });
  return endAll;
}
