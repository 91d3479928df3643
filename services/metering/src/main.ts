import { consumeEvents } from '@offshoot/bus';
import { meteringCalls } from '@offshoot/contracts';
import { repeat, runService, wholeNumber } from '@offshoot/service';
import * as z from 'zod';
import { Horizons } from './horizon';
import { Ledger } from './ledger';
import { Rates } from './rates';
import { sampleStorage } from './storage-sampler';
import { Usage } from './usage';

const PULSE_MS = 5000;

const schema = z.object({
  /** How often each project's stored bytes are read. */
  OFFSHOOT_STORAGE_SAMPLE_MS: wholeNumber(100, 3600_000).default(60_000),
});

await runService('metering', schema, async ({ settings, bus, log }) => {
  const ledger = await Ledger.open(bus);
  const events = await consumeEvents(bus, 'metering', log, (event) => ledger.record(event));
  const rates = new Rates(ledger);
  const horizons = new Horizons(bus, ledger, events);
  const usage = new Usage(ledger, rates, horizons);
  const loops = [
    repeat("following the scheduler's pulse", PULSE_MS, log, async () => {
      await rates.list();
      await horizons.beat();
    }),
    repeat('sampling storage', settings.OFFSHOOT_STORAGE_SAMPLE_MS, log, () =>
      sampleStorage(bus, ledger),
    ),
  ];
  bus.serveOperations('metering', {
    'usage.get': async (request, { project }) => (await usage.report(project, request)).total,
    'usage.report': (request, { project }) => usage.report(project, request),
    'rate.list': async () => ({ cards: await rates.list() }),
    'rate.set': (request, { operationId }) => rates.set(request, operationId),
  });
  bus.serve(meteringCalls.spent, async ({ project, groupId }) => ({
    usd: await usage.spent(project, groupId),
  }));
  return {
    async stop() {
      // They may be waiting for a service that has stopped, and each of their steps stands alone.
      for (const loop of loops) void loop.stop();
      await events.stop();
    },
  };
});
