import { setMaxListeners } from 'node:events';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { blockdBinary } from '@offshoot/assets';
import { imageCacheCalls, MIB } from '@offshoot/contracts';
import { checkObjectStore, type ObjectStore } from '@offshoot/object-store';
import { Locks, openRedis } from '@offshoot/redis';
import { repeat, type Running, type ServiceContext } from '@offshoot/service';
import { gauge } from '@offshoot/telemetry';
import { Blobs, sharedSuspects } from './blobs';
import { Builder } from './build';
import { BuiltIn, loadBuiltIn } from './built-in';
import { Converter } from './convert';
import { Fence } from './fence';
import { Externals, Importer } from './import';
import { Cluster, Jobs, stopping, TemplateWork } from './jobs';
import { LayerCache } from './layer-cache';
import { patiently } from './patience';
import { unwatched } from './progress';
import { RENEWALS_PER_LEASE, REPLICA_LEASE_MS, replicaIdIn, Replicas } from './replicas';
import { Retention } from './retention';
import type { ImageCacheSettings } from './settings';
import { isOurChore, PREFIX } from './shared-state';
import { Turns } from './turns';
import { serveUploads, Uploads } from './uploads';

const REVIEW_MS = 500;
const SWEEP_MS = 30_000;
const CLEANING_MS = 6 * 3600_000;
/** What a stop waits for Redis and the object store. What it leaves undone is as after a crash. */
const PARTING_MS = 2000;

/** Wires the parts of image-cache together, and serves them. */
export async function startImageCache(
  { settings, bus, log, app, url }: ServiceContext<ImageCacheSettings>,
  store: ObjectStore,
): Promise<Running> {
  const clusterToken = settings.OFFSHOOT_CLUSTER_TOKEN;
  const insecureRegistries = settings.OFFSHOOT_INSECURE_REGISTRIES;
  const scale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const folder = (name: string) => join(settings.OFFSHOOT_IMAGE_CACHE_DIR, name);
  const stop = new AbortController();
  const stopped = stop.signal;
  setMaxListeners(0, stopped);

  const installed = loadBuiltIn(settings.OFFSHOOT_RECIPES);
  const [redis, replicaId] = await Promise.all([
    openRedis(settings.OFFSHOOT_REDIS_URL, scale, log),
    replicaIdIn(folder('')),
    checkObjectStore(store, log),
  ]);
  const leaseMs = REPLICA_LEASE_MS * scale;
  const replicas = new Replicas(redis, replicaId, url, leaseMs);
  const turns = new Turns(new Locks(redis, `${PREFIX}turn:`, leaseMs));
  const retention = new Retention(bus, log);
  const shared = { store, redis, bus, replicas, clusterToken, log };

  const builtIn: BuiltIn = new BuiltIn(installed, { store, blobs: () => blobs, turns, log });
  const { OFFSHOOT_NETWORK_ALLOW: opened, OFFSHOOT_NETWORK_DENY: closed } = settings;
  const fence = new Fence({ opened, closed });
  const externals = new Externals({ store, clusterToken, insecureRegistries, fence });
  const [blobs, uploads] = await Promise.all([
    Blobs.open({
      store,
      dir: folder('blobs'),
      maxBytes: settings.OFFSHOOT_IMAGE_CACHE_MIB * MIB,
      external: externals.find,
      async spare(blob) {
        const origin = await builtIn.find(blob);
        if (origin) mending.soon();
        return origin;
      },
      retain: retention.retain,
      suspects: sharedSuspects(redis, log),
      log,
    }),
    Uploads.open({
      ...shared,
      stopped,
      dir: folder('uploads'),
      maxProjectBytes: settings.OFFSHOOT_UPLOADS_MIB * MIB,
    }),
  ]);
  const caching = { store, blobs, lifetimeMs: settings.OFFSHOOT_LAYER_CACHE_SECONDS * 1000, log };
  const conversions = new LayerCache('conversions', caching);
  const steps = new LayerCache('build-steps', caching);
  const common = { ...shared, blobs, turns, blockdBinary: blockdBinary() };
  const converter = await Converter.open({ ...common, cache: conversions, dir: folder('convert') });
  const importing = { ...common, converter, uploads, externals, insecureRegistries, fence };
  const importer = new Importer({ ...importing, dir: folder('import') });
  const builder = new Builder({ ...importing, importer, cache: steps, dir: folder('build') });
  const cluster = new Cluster(bus, scale);
  const work = new TemplateWork({ importer, builder, builtIn, uploads, cluster, retention, log });
  const jobs = new Jobs({ ...shared, work });

  await patiently(stopped, () => replicas.renew());
  const renewals = repeat("this replica's entry", leaseMs / RENEWALS_PER_LEASE, log, () =>
    replicas.renew(),
  );
  // Readiness waits for none of these, so it depends on neither the store nor snapshot-store.
  const mending = repeat('the upkeep of built-in images', SWEEP_MS, log, () =>
    patiently(stopped, () => builtIn.mend()),
  );
  const chores = [
    mending,
    repeat('the review of jobs', REVIEW_MS, log, () => jobs.runner.review()),
    repeat('the upkeep of jobs', SWEEP_MS, log, () => jobs.sweep()),
    repeat('the upkeep of uploads', SWEEP_MS, log, () => uploads.sweep()),
    repeat('the removal of stale records', 10 * SWEEP_MS, log, async () => {
      if (!(await isOurChore(redis, 'cleaning', CLEANING_MS))) return;
      await jobs.removeOrphans();
      await uploads.removeOrphans();
      for (const cache of [conversions, steps]) await cache.sweep(stopped);
    }),
  ];
  gauge('offshoot.jobs.running', 'Jobs that this replica runs', () => jobs.runner.count);

  blobs.serve(app, clusterToken);
  serveUploads(app, uploads, clusterToken);
  bus.serve(imageCacheCalls.builtIn, () => builtIn.images);
  bus.serve(imageCacheCalls.assemble, ({ name }) =>
    retention.during({ ...unwatched, signal: stopped }, (progress) =>
      builtIn.obtain(name, progress),
    ),
  );
  bus.serve(imageCacheCalls.locate, () => ({ url, replicas: replicas.alive }));
  bus.serve(imageCacheCalls.import, ({ project, reference, diskMib }) =>
    retention.during({ ...unwatched, signal: stopped }, (progress) =>
      work.import(project, { reference }, { diskMib }, progress),
    ),
  );
  bus.serve(imageCacheCalls.blank, ({ project, sizeBytes }) =>
    retention.during({ ...unwatched, signal: stopped }, (progress) =>
      converter.convert(project, [], sizeBytes, progress),
    ),
  );
  bus.serve(imageCacheCalls.readJob, (request) => jobs.readHere(request), replicaId);
  bus.serve(
    imageCacheCalls.writeUpload,
    ({ project, piece }) => uploads.writeHere(project, piece),
    replicaId,
  );
  bus.serveOperations('image-cache', {
    'template.pull': (request, caller) => jobs.start(caller, { kind: 'pull', request }),
    'template.build': (request, caller) => jobs.start(caller, { kind: 'build', request }),
    'template.prepare': (request, caller) => jobs.start(caller, { kind: 'prepare', request }),
    'job.get': (request, { project }) => jobs.get(project, request),
    'job.read': (request, { project }) => jobs.read(project, request),
    'job.list': (request, { project }) => jobs.list(project, request),
    'job.cancel': ({ id }, { project }) => jobs.cancel(project, id),
    'upload.missing': async ({ digests }, { project }) => ({
      missing: await uploads.missing(project, digests),
    }),
    'upload.write': (request, { project }) => uploads.write(project, request),
  });

  const briefly = (parting: Promise<unknown>) =>
    Promise.race([
      parting.catch(() => undefined),
      sleep(PARTING_MS * scale, undefined, { ref: false }),
    ]);
  return {
    async drain() {
      // Jobs hear of the stop first, or they would take it for a failure of their work.
      const suspended = jobs.runner.suspend();
      stop.abort(stopping());
      await Promise.all([suspended, briefly(Promise.all(chores.map((chore) => chore.stop())))]);
      await briefly(renewals.stop().then(() => replicas.leave()));
    },
    async stop() {
      await converter.close();
      await blobs.close();
      retention.stop();
      redis.disconnect();
    },
  };
}
