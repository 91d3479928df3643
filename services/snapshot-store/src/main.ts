import { consumeEvents } from '@offshoot/bus';
import { snapshotStoreCalls as calls } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { repeat, runService } from '@offshoot/service';
import { z } from 'zod';
import { Boots } from './boots';
import { Catalogue } from './catalogue';
import { describe } from './describe';
import { Images } from './images';
import { collect, superseded } from './retention';
import { Templates } from './templates';

const COLLECT_EVERY_MS = 2000;
/** A node that stops renewing its claim on a boot loses it after this long. */
const BOOT_CLAIM_MS = 15_000;

const schema = z.object({
  OFFSHOOT_STORE_URL: z.url({ protocol: /^file$/, error: 'must be a file: URL' }),
});

await runService('snapshot-store', schema, async ({ settings, bus, log }) => {
  const store = openObjectStore(settings.OFFSHOOT_STORE_URL);
  const catalogue = await Catalogue.open(store, log);
  const templates = new Templates(catalogue, await Images.open(store, log), bus);
  const boots = new Boots(store, log, BOOT_CLAIM_MS * settings.OFFSHOOT_TIMEOUT_SCALE);
  const collector = repeat('collecting snapshots', COLLECT_EVERY_MS, log, () =>
    collect(catalogue, bus),
  );
  const events = await consumeEvents(bus.nats, 'snapshot-store', log, async (event) => {
    for (const { id } of superseded(event, catalogue.pausesOf(event.sandbox.id))) {
      await catalogue.discard(id);
      collector.soon();
    }
  });

  const done = () => ({});
  bus.serve(calls.resolve, async ({ project, template, diskMib }) => {
    const found = await templates.resolve(project, template, diskMib);
    return 'image' in found
      ? { image: found.image, sizes: found.sizes }
      : { snapshot: found, stored: false };
  });
  bus.serve(calls.find, async ({ project, template }) => {
    const found = await templates.find(project, template);
    return found ? describe(found) : null;
  });
  bus.serve(calls.findImage, async ({ project, template }) => {
    const found = await templates.find(project, template);
    if (!found || !('image' in found)) return null;
    return { image: found.image, sizes: found.sizes, template: describe(found) };
  });
  bus.serve(calls.checkNames, ({ project, names }) =>
    templates.checkNames(project, names).then(done),
  );
  bus.serve(calls.register, ({ names, ...content }) =>
    templates.register(names, content).then(describe),
  );
  bus.serve(calls.claimBoot, (claim) => boots.claim(claim, claim.damagedId));
  bus.serve(calls.settleBoot, (claim) => boots.settle(claim, claim.boot).then(done));
  bus.serve(calls.commit, (manifest) => templates.commitSnapshot(manifest).then(done));
  bus.serve(calls.discard, ({ snapshotId }) => catalogue.discard(snapshotId).then(done));
  bus.serve(calls.missing, (ids) => ids.filter((id) => !catalogue.knows(id)));
  bus.serveOperations('snapshot-store', {
    'template.list': (request, { project }) => templates.list(project, request),
    'template.get': ({ name }, { project }) => templates.get(project, name).then(describe),
    'template.tag': ({ name, as }, { project }) => templates.tag(project, name, as).then(describe),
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
