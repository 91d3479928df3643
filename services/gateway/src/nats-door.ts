import { Responder, type Bus } from '@offshoot/bus';
import { INTERNAL_PREFIX, SUBJECT_PREFIX } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import { Match } from 'nats';
import type { Dispatcher } from './dispatcher';

/** A caller picks where its reply goes, and must not aim the gateway's rights at these. */
const RESERVED = ['$', 'offshoot.', INTERNAL_PREFIX];

/** Serves the public API on NATS. */
export function openNatsDoor(bus: Bus, dispatcher: Dispatcher, log: Logger): Responder {
  const door = new Responder(bus.nats, log, { keepAlive: false });
  door.listen(
    `${SUBJECT_PREFIX}>`,
    ({ subject, headers, data }) =>
      dispatcher.handle({
        name: subject.slice(SUBJECT_PREFIX.length),
        header: (name) => headers?.values(name, Match.IgnoreCase)[0],
        body: () => data,
      }),
    { accepts: (replyTo) => !RESERVED.some((prefix) => replyTo.startsWith(prefix)) },
  );
  return door;
}
