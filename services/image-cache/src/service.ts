import { setMaxListeners } from 'node:events';
import { join } from 'node:path';
import { blockdBinary } from '@offshoot/assets';
import { imageCacheCalls } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { repeat, type Running, type ServiceContext } from '@offshoot/service';
import { Blobs } from './blobs';
import { Builder } from './build';
import { loadBuiltIn } from './built-in';
import { Converter } from './convert';
import { Externals, Importer } from './import';
import { Cluster, Jobs, stopping, TemplateWork } from './jobs';
import { unwatched } from './progress';
import type { ImageCacheSettings } from './settings';
import { serveUploads, Uploads } from './uploads';

const MIB = 2 ** 20;
const SWEEP_MS = 30_000;

/** Wires the parts of image-cache together, and serves them. */
export async function startImageCache(
  { settings, bus, log, app, url }: ServiceContext<ImageCacheSettings>,
  store: ObjectStore,
): Promise<Running> {
  const clusterToken = settings.OFFSHOOT_CLUSTER_TOKEN;
  const insecureRegistries = settings.OFFSHOOT_INSECURE_REGISTRIES;
  const folder = (name: string) => join(settings.OFFSHOOT_IMAGE_CACHE_DIR, name);

  const externals = new Externals({ store, clusterToken, insecureRegistries });
  const [blobs, uploads] = await Promise.all([
    Blobs.open({
      store,
      dir: folder('blobs'),
      maxBytes: settings.OFFSHOOT_IMAGE_CACHE_MIB * MIB,
      external: externals.find,
      log,
    }),
    Uploads.open(folder('uploads'), settings.OFFSHOOT_UPLOADS_MIB * MIB),
  ]);
  const common = { store, blobs, blockdBinary: blockdBinary(), log };
  const [builtIn, converter] = await Promise.all([
    loadBuiltIn(blobs),
    Converter.open({ ...common, dir: folder('convert') }),
  ]);
  const importing = { ...common, converter, uploads, externals, insecureRegistries };
  const importer = new Importer({ ...importing, dir: folder('import') });
  const builder = new Builder({ ...importing, bus, importer, clusterToken, dir: folder('build') });
  const cluster = new Cluster(bus, settings.OFFSHOOT_TIMEOUT_SCALE);
  const work = new TemplateWork({ importer, builder, uploads, cluster, log });
  const jobs = new Jobs({ store, clusterToken, work, log });

  const stopped = new AbortController();
  setMaxListeners(0, stopped.signal);

  blobs.serve(app, clusterToken);
  serveUploads(app, uploads, clusterToken);
  bus.serve(imageCacheCalls.builtIn, () => builtIn);
  bus.serve(imageCacheCalls.locate, () => ({ url, replicas: [{ id: 'only', url }] }));
  bus.serve(imageCacheCalls.import, ({ project, reference, diskMib }) =>
    work.import(project, { reference }, { diskMib }, { ...unwatched, signal: stopped.signal }),
  );
  bus.serveOperations('image-cache', {
    'template.pull': (request, caller) => jobs.start(caller, { kind: 'pull', request }),
    'template.build': (request, caller) => jobs.start(caller, { kind: 'build', request }),
    'template.prepare': (request, caller) => jobs.start(caller, { kind: 'prepare', request }),
    'job.get': (request, { project }) => jobs.get(project, request),
    'job.read': (request, { project }) => jobs.read(project, request),
    'job.list': (request, { project }) => jobs.list(project, request),
    'job.cancel': ({ id }, { project }) => jobs.cancel(project, id),
    'upload.missing': ({ digests }, { project }) => ({
      missing: uploads.missing(project, digests),
    }),
    'upload.write': (request, { project }) => uploads.write(project, request),
  });

  // The first sweep takes up the stored jobs, which readiness does not wait for.
  const sweeps = [
    repeat('the upkeep of jobs', SWEEP_MS, log, () => jobs.sweep()),
    repeat('the upkeep of uploads', SWEEP_MS, log, () => uploads.sweep()),
  ];
  return {
    async drain() {
      stopped.abort(stopping());
      await Promise.all([jobs.suspend(), ...sweeps.map((sweep) => sweep.stop())]);
    },
    async stop() {
      await converter.close();
      await blobs.close();
    },
  };
}
