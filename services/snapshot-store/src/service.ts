import { consumeEvents, type Bus } from '@offshoot/bus';
import { snapshotStoreCalls as calls, snapshotManifest } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { Locks, type Redis } from '@offshoot/redis';
import { repeat, type Running } from '@offshoot/service';
import { gauge, type Logger } from '@offshoot/telemetry';
import { Boots } from './boots';
import { BuiltIn } from './built-in';
import { Catalogue } from './catalogue';
import { startChores } from './chores';
import { Collector } from './collect/collector';
import { describe } from './describe';
import { dropOnNode, erase } from './disposal';
import { serveArtifacts } from './kept/artifacts';
import { serveVolumes } from './kept/volumes';
import type { Options, Parts } from './parts';
import { isBuilt, rebuildIfLost } from './rebuild';
import { PREFIX, RedisIndex } from './redis-index';
import { retain } from './retain';
import { review } from './reviews';
import { observeStatus, status } from './status';
import { storageOf } from './storage';
import { complete, fetchSnapshot, storedSteps } from './stored-snapshots';
import { Templates } from './templates';
import { Uploads } from './uploads';

const LOCK_MS = 10_000;
/** How long a call waits for a rebuild. */
const REBUILD_WAIT_MS = 10_000;
const WATCH_INDEX_MS = 500;
const WATCH_ROUNDS_MS = 5000;
const REFRESH_BUILT_IN_MS = 5000;
const REVIEW_AGAIN_MS = 500;

interface Dependencies {
  store: ObjectStore;
  redis: Redis;
  bus: Bus;
  log: Logger;
  options: Options;
}

export function partsOf(given: Dependencies): Parts {
  const { redis, options } = given;
  const index = new RedisIndex(redis, REBUILD_WAIT_MS * options.timeoutScale);
  const locks = new Locks(redis, `${PREFIX}lock:`, LOCK_MS * options.timeoutScale);
  return { ...given, index, locks };
}

/** One replica. */
export async function startSnapshotStore(parts: Parts): Promise<Required<Pick<Running, 'stop'>>> {
  const { bus, log, options } = parts;
  await isBuilt(parts);
  const catalogue = new Catalogue(parts.index);
  const builtIn = new BuiltIn(bus);
  const templates = new Templates(parts, builtIn);
  const boots = new Boots(parts);
  const uploads = new Uploads(parts);
  const collector = new Collector(parts, builtIn);
  observeStatus(parts);
  gauge('offshoot.store.uploads.active', 'Uploads that run or wait here', () => uploads.count);

  const erasures = startChores(parts, 'erasures', (id) => erase(parts, id));
  const dropping = startChores(parts, 'dropping', async (nodeId) =>
    (await dropOnNode(parts, nodeId)) ? { againMs: 0 } : undefined,
  );
  const dispose = () => [erasures, dropping].forEach((chores) => chores.soon());
  const reviews = startChores(parts, 'reviews', async (sandboxId) => {
    const { again, discarded } = await review(parts, sandboxId);
    if (discarded > 0) dispose();
    return again ? { againMs: REVIEW_AGAIN_MS } : undefined;
  });
  const background = [
    ...[erasures, dropping, reviews],
    repeat('rebuilding the index', WATCH_INDEX_MS, log, () => rebuildIfLost(parts)),
    repeat('collecting', Math.min(options.collectEveryMs / 2, WATCH_ROUNDS_MS), log, () =>
      collector.runIfDue(),
    ),
    repeat('listing built-in images', REFRESH_BUILT_IN_MS, log, async () => {
      await builtIn.refresh();
    }),
    await consumeEvents(bus, 'snapshot-store', log, async ({ sandbox }) => {
      await catalogue.askReview(sandbox.id);
      reviews.soon();
    }),
  ];

  bus.serve(calls.resolve, async ({ project, template, diskMib }) => {
    const found = await templates.resolve(project, template, diskMib);
    return 'image' in found
      ? { image: found.image, sizes: found.sizes }
      : { snapshot: snapshotManifest.parse(found), stored: found.stored };
  });
  bus.serve(calls.find, async ({ project, template }) => {
    const found = await templates.find(project, template);
    return found ? describe(found) : null;
  });
  bus.serve(calls.findImage, async ({ project, template }) => {
    const found = await templates.find(project, template);
    if (!found || !('image' in found)) return null;
    const whole = await builtIn.assembled(found);
    return { image: whole.image, sizes: whole.sizes, template: describe(whole) };
  });
  bus.serveAction(calls.checkNames, ({ project, names }) => templates.checkNames(project, names));
  bus.serve(calls.register, ({ names, ...content }) =>
    templates.register(names, content).then(describe),
  );
  bus.serve(calls.claimBoot, (claim) => boots.claim(claim, claim.damagedId));
  bus.serve(calls.findBoot, ({ key }) => boots.find(key));
  bus.serveAction(calls.settleBoot, (claim) => boots.settle(claim, claim.boot));
  // Its review waits for the next poll, so as not to compete with the pause that is ending.
  bus.serveAction(calls.commit, (manifest) => catalogue.enter('commit', manifest));
  bus.serveAction(calls.upload, ({ blob, url }) => uploads.upload(blob, url));
  bus.serve(calls.complete, async (snapshot) => ({
    missing: await complete(parts, snapshot).finally(() => reviews.soon()),
  }));
  bus.serve(calls.fetch, ({ snapshotId }) => fetchSnapshot(parts, snapshotId));
  bus.serve(calls.retain, async ({ digests, forMs }) => {
    await retain(parts, digests, forMs);
    return { graceMs: options.graceMs };
  });
  bus.serve(calls.storedSandboxes, (which) => catalogue.storedSandboxes(which));
  bus.serve(calls.storedSteps, ({ sandboxId, after }) => storedSteps(parts, sandboxId, after));
  bus.serve(calls.durability, (ids) => catalogue.durabilityOf(ids));

  bus.serve(calls.storage, ({ only }) => storageOf(parts.index, only));
  bus.serve(calls.missing, (ids) => catalogue.missing(ids));
  serveVolumes(parts);
  bus.serveOperations('snapshot-store', {
    ...serveArtifacts(parts),
    'template.list': (request, { project }) => templates.list(project, request),
    'template.get': ({ name }, { project }) => templates.get(project, name).then(describe),
    'template.tag': ({ name, as }, { project }) => templates.tag(project, name, as).then(describe),
    'template.delete': ({ name }, caller) => templates.delete(caller, name).finally(dispose),
    'store.status': () => status(parts),
    'store.collect': () => collector.runNow().then(() => status(parts)),
  });

  return {
    async stop() {
      collector.stop();
      await Promise.all(background.map((each) => each.stop()));
    },
  };
}
