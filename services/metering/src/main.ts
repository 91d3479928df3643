import { consumeEvents } from '@offshoot/bus';
import { runService } from '@offshoot/service';
import { z } from 'zod';
import { Ledger } from './ledger';

await runService('metering', z.object({}), async ({ bus, log }) => {
  const ledger = await Ledger.open(bus);
  const events = await consumeEvents(bus.nats, 'metering', log, (event) => ledger.record(event));
  bus.serveOperations('metering', {
    'usage.get': ({ sandboxId }, { project }) => ledger.usage(project, sandboxId, new Date()),
  });
  return { stop: () => events.stop() };
});
