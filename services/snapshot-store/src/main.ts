import { consumeEvents } from '@offshoot/bus';
import { snapshotStoreCalls as calls } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { repeat, runService } from '@offshoot/service';
import { z } from 'zod';
import { Catalogue } from './catalogue';
import { collect, superseded } from './retention';
import { Templates } from './templates';

const COLLECT_EVERY_MS = 2000;

const schema = z.object({
  OFFSHOOT_STORE_URL: z.url({ protocol: /^file$/, error: 'must be a file: URL' }),
});

await runService('snapshot-store', schema, async ({ settings, bus, log }) => {
  const catalogue = await Catalogue.open(openObjectStore(settings.OFFSHOOT_STORE_URL), log);
  const templates = new Templates(catalogue, bus);
  const collector = repeat('collecting snapshots', COLLECT_EVERY_MS, log, () =>
    collect(catalogue, bus),
  );
  const events = await consumeEvents(bus.nats, 'snapshot-store', log, async (event) => {
    for (const { id } of superseded(event, catalogue.pausesOf(event.sandbox.id))) {
      await catalogue.discard(id);
      collector.soon();
    }
  });

  bus.serve(calls.resolve, ({ project, template }) => templates.resolve(project, template));
  bus.serve(calls.find, ({ project, template }) => templates.find(project, template));
  bus.serve(calls.commit, (manifest) => catalogue.commit(manifest).then(() => ({})));
  bus.serve(calls.discard, ({ snapshotId }) => catalogue.discard(snapshotId).then(() => ({})));
  bus.serve(calls.missing, (ids) => ids.filter((id) => !catalogue.knows(id)));
  bus.serveOperations('snapshot-store', {
    'template.list': (request, { project }) => templates.list(project, request),
    'template.delete': ({ name }, caller) =>
      templates.delete(caller, name).finally(() => collector.soon()),
  });

  return {
    async stop() {
      await events.stop();
      await collector.stop();
    },
  };
});
