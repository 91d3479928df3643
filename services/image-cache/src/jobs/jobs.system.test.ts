// The real jobs, on real Redis and NATS, a store in memory, and fakes of the importer, the builder and the other services.
import { api, imageCacheCalls, OffshootError, randomId } from '@offshoot/contracts';
import { waitFor } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it, vi } from 'vitest';
import { repeat, untilAborted } from '@offshoot/service';
import { useTestReplicas } from '../test-replicas';
import { Cluster, Jobs, TemplateWork } from './index';
import { MAX_UNFINISHED } from './job-table';
import { ENDED_KEPT_MS } from './jobs';
import { MAX_STRIKES } from './runner';
import { SealedOrders } from './sealed-orders';
import { MAX_IMPORTS } from './template-work';
import { MAX_LOG_BYTES } from './transcript';

const servers = useTestReplicas({ beforeAll, afterAll, afterEach });
const MIB = 2 ** 20;
const fakeImage = (diskMib = 8192) => ({
  layers: [],
  diskBytes: diskMib * MIB,
  defaults: { env: {} },
  warmUp: [],
  start: null,
  ready: null,
  config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
});
const templateOf = (name) => ({
  id: `id of ${name}`,
  name,
  kind: 'image',
  vcpus: null,
  memoryMib: null,
  diskMib: 8192,
  source: name,

  sizeBytes: 0,
  labels: {},
  ports: [],
  sandboxId: null,
  nodeId: null,
  durability: null,
  createdAt: null,
});
const hang = ({ signal }) => untilAborted(new Promise(() => undefined), signal);

let objects, catalogue, importer, builder, calls, jobs, first;
const stops = [];

const fakeStore = {
  put: async (key, body) => void objects.set(key, body),
  get: async (key) => objects.get(key) ?? null,
  delete: async (key) => void objects.delete(key),
  list: async (folder) => [...objects.keys()].filter((key) => key.startsWith(`${folder}/`)),
};
const fakeUploads = {
  async require(_project, digests) {
    if (digests.length > 0) throw new OffshootError('not_found', 'there is no upload');
  },
  hold: async () => ({ release: async () => undefined }),
};

/** Once it is killed, it can change nothing more. */
async function replica(id, { clusterToken = 'token', leaseMs = undefined } = {}) {
  const parts = await servers.join(id, leaseMs);
  const { bus, log } = parts;
  const fakeBus = { call: async ({ name }, request) => calls[name.split('.')[1]](request) };
  const work = new TemplateWork({
    importer,
    builder,
    uploads: fakeUploads,
    cluster: new Cluster(fakeBus, 1),
    log,
    builtIn: { hasRecipe: () => false, obtain: () => Promise.reject(new Error('no recipes')) },
    retention: { during: (watcher, work) => work(watcher) },
  });
  const jobs = new Jobs({ ...parts, store: fakeStore, clusterToken, work });
  bus.serve(imageCacheCalls.readJob, (request) => jobs.readHere(request), id);
  await jobs.runner.review();
  const reviews = repeat('reviews', 50, log, () => jobs.runner.review());
  stops.push(() => Promise.all([reviews.stop(), jobs.runner.suspend()]));
  return { ...parts, jobs, reviews };
}

async function restart(clusterToken?) {
  await first?.kill();
  first = await replica('a', { clusterToken });
  jobs = first.jobs;
}

beforeEach(async () => {
  [objects, catalogue, first] = [new Map(), new Map(), undefined];
  importer = { import: vi.fn(async (_project, _source, { diskMib }) => fakeImage(diskMib)) };
  builder = { check: vi.fn(), build: vi.fn(async () => fakeImage()) };
  calls = {
    'check-names': vi.fn(),
    'pick-node': vi.fn(() => ({ nodeId: 'node-1' })),
    prepare: vi.fn(() => ({ booted: true, output: 'listening\n' })),
    'find-image': ({ template }) => catalogue.get(template) ?? null,
    register: vi.fn(({ names, image, sizes }) => {
      for (const name of names) catalogue.set(name, { image, sizes, template: templateOf(name) });
      return templateOf(names[0]);
    }),
  };
  await restart();
});
afterEach(async () => {
  vi.useRealTimers();
  await Promise.all(stops.splice(0).map((stop) => stop()));
});

const start = (kind, request, { operationId = randomId(), project = 'p' } = {}) =>
  jobs.start(
    { project, operationId },
    { kind, request: api[`template.${kind}`].request.parse(request) },
  );
const finish = (kind, request, caller?) => start(kind, { ...request, waitMs: 60_000 }, caller);
const ended = (id) => jobs.get('p', { id, waitMs: 60_000 });
const read = (id, more = {}) =>
  jobs.read('p', { id, offset: 0, reportOffset: 0, waitMs: 0, ...more });
const imported = () => importer.import.mock.calls.map(([, { reference }]) => reference);
const untilImports = (count) => waitFor(() => expect(importer.import).toHaveBeenCalledTimes(count));

async function readAll(id) {
  const pages = [await read(id)];
  while (!pages.at(-1).eof) {
    pages.push(
      await read(id, { offset: pages.at(-1).next, reportOffset: pages.at(-1).nextReport }),
    );
  }
  return {
    pages,
    log: pages.flatMap(({ log }) => log),
    reports: pages.flatMap(({ reports }) => reports),
  };
}

describe('pulls and builds', () => {
  it('names a pull after its reference, boots nothing, and lets a retry join it', async () => {
    const caller = { operationId: 'same' };
    const [job, twin] = await Promise.all(
      [1, 2].map(() => finish('pull', { image: 'python:3' }, caller)),
    );
    expect(job).toMatchObject({
      state: 'succeeded',
      template: { name: 'docker.io/library/python:3' },
    });
    expect(twin).toEqual(job);
    await restart();
    expect(await finish('pull', { image: 'python:3' }, caller)).toEqual(job);
    expect(importer.import).toHaveBeenCalledOnce();
    expect(calls.prepare).not.toHaveBeenCalled();
  });

  it('boots a build with its start and ready commands, and names every tag', async () => {
    const request = { name: 'web:v1', tags: ['v2', 'v1'], dockerfile: 'FROM a', memoryMib: 256 };
    const { id } = await finish('build', {
      ...request,
      start: 'serve',
      ready: 'probe',
      diskMib: 9000,
    });
    expect(calls.prepare.mock.calls[0][0]).toMatchObject({
      image: {
        start: ['/bin/sh', '-c', 'serve'],
        ready: { argv: ['/bin/sh', '-c', 'probe'], timeoutMs: 60_000 },
      },
      shape: { vcpus: 1, memoryMib: 256 },
      diskBytes: 9000 * MIB,
    });
    expect([...catalogue.keys()]).toEqual(['web:v1', 'web:v2']);
    expect((await read(id)).log).toEqual([{ source: 'guest', text: 'listening\n' }]);
  });

  it('names the way out of a failing ENTRYPOINT, which is not to start it', async () => {
    builder.build.mockResolvedValue({ ...fakeImage(), start: ['false'] });
    calls.prepare.mockImplementation(({ image }) => {
      if (image.start) throw new OffshootError('build_failed', 'the start command exited with 1');
      return { booted: true, output: '' };
    });
    const build = (start?) => finish('build', { name: 'a', dockerfile: 'FROM a', start });
    expect((await build()).error.message).toMatch(/--no-start.*exited with 1/);
    expect((await build('false')).error.message).toBe('the start command exited with 1');
    expect((await build(null)).state).toBe('succeeded');
  });

  it('names nothing that fails to boot, or whose disk is too small', async () => {
    calls.prepare.mockRejectedValue(new OffshootError('build_failed', 'never ready'));
    expect((await finish('pull', { image: 'a/b', ready: 'false' })).error.message).toBe(
      'never ready',
    );
    const small = await finish('build', { name: 'a', dockerfile: 'FROM a', diskMib: 64 });
    expect(small).toMatchObject({
      state: 'failed',
      error: { message: expect.stringMatching(/8192 MiB/) },
    });
    expect(catalogue.size).toBe(0);
  });

  it('makes no job of what can be refused at once', async () => {
    await expect(start('pull', { image: 'UPPER' })).rejects.toThrow(/not an image reference/);
    await expect(start('pull', { image: 'a', readyTimeoutMs: 5 })).rejects.toThrow(/goes with/);
    await expect(start('pull', { upload: `sha256:${'0'.repeat(64)}` })).rejects.toThrow(
      /no upload/,
    );
    calls['check-names'].mockRejectedValue(new OffshootError('already_exists', 'taken'));
    await expect(start('pull', { image: 'a', name: 'base' })).rejects.toThrow('taken');
    expect((await jobs.list('p', { limit: 1 })).jobs).toEqual([]);
  });

  it('waits for a service that is away', async () => {
    calls['pick-node'].mockRejectedValueOnce(new OffshootError('no_capacity', 'no node is ready'));
    calls.register.mockRejectedValueOnce(new OffshootError('unavailable', 'it is not running'));
    expect((await finish('pull', { image: 'a', boot: true })).state).toBe('succeeded');
  });
});

describe('a job', () => {
  it('is not found by another project, nor listed for it', async () => {
    const { id } = await finish('pull', { image: 'a' });
    await expect(jobs.get('q', { id, waitMs: 0 })).rejects.toMatchObject({ code: 'not_found' });
    await expect(jobs.cancel('q', id)).rejects.toMatchObject({ code: 'not_found' });
    expect((await jobs.list('q', { limit: 10 })).jobs).toEqual([]);
  });

  it('is listed newest first, in pages, until it expires', async () => {
    vi.useFakeTimers({ toFake: ['Date'] });
    for (const image of ['a', 'b', 'c']) {
      vi.setSystemTime(Date.now() + 1000);
      await finish('prepare', { images: [image] });
    }
    const first = await jobs.list('p', { limit: 2 });
    const second = await jobs.list('p', { limit: 2, after: first.next });
    expect([...first.jobs, ...second.jobs].map(({ description }) => description)).toEqual([
      'c',
      'b',
      'a',
    ]);
    expect(second.next).toBeNull();
    vi.setSystemTime(Date.now() + ENDED_KEPT_MS);
    await jobs.sweep();
    expect([objects.size, (await jobs.list('p', { limit: 2 })).jobs]).toEqual([0, []]);
  });

  it('wakes a reader, and keeps the end of a flood in pages that fit a message', async () => {
    let go;
    const gate = new Promise((resolve) => (go = resolve));
    importer.import.mockImplementation(async (_project, _source, _options, progress) => {
      progress.task({ id: 'layer', label: 'layer', doneBytes: 1, totalBytes: 2, state: 'running' });
      await gate;
      progress.output('\0😀'.repeat(MAX_LOG_BYTES / 8));
      progress.log('the end');
      return fakeImage();
    });
    const { id } = await start('pull', { image: 'a' });
    const waiting = read(id, { waitMs: 600_000 });
    go();
    await waiting;
    await ended(id);
    await restart();
    const { pages, log } = await readAll(id);
    expect(pages[0]).toMatchObject({ dropped: true, tasks: [{ id: 'layer', doneBytes: 1 }] });
    expect(pages.slice(1).some(({ dropped }) => dropped)).toBe(false);
    for (const page of pages) expect(Buffer.byteLength(JSON.stringify(page))).toBeLessThan(MIB / 2);
    expect(Buffer.byteLength(JSON.stringify(log))).toBeLessThan(MAX_LOG_BYTES);
    expect(log.every(({ text }) => text.isWellFormed())).toBe(true);
    expect(log.at(-1)).toEqual({ source: 'platform', text: 'the end' });
  });

  it('waits for a turn, can be cancelled there or at work, and is one of a bounded number', async () => {
    importer.import.mockImplementation((_project, _source, _options, progress) => hang(progress));
    const started = [];
    for (let n = 0; n < MAX_UNFINISHED; n++) started.push(await start('pull', { image: `a${n}` }));
    await expect(start('pull', { image: 'a' })).rejects.toMatchObject({ code: 'limit_exceeded' });
    await untilImports(MAX_IMPORTS);
    for (const { id } of [started[MAX_IMPORTS], started[0]]) {
      expect(await jobs.cancel('p', id)).toMatchObject({
        state: 'cancelled',
        error: { code: 'cancelled' },
      });
    }
    await untilImports(MAX_IMPORTS + 1);
    expect(imported().at(-1)).toContain(`a${MAX_IMPORTS + 1}`);
    expect(calls.register).not.toHaveBeenCalled();
  });
});

describe('a restart', () => {
  const auths = { 'r.test': { username: 'someone', password: 'open-sesame' } };
  const hangOnce = () => importer.import.mockImplementationOnce((...given) => hang(given[3]));

  it('takes a job up with its login, which is never stored in the clear', async () => {
    hangOnce();
    const { id } = await start('pull', { image: 'r.test/a', auths });
    await untilImports(1);
    const stored = () => first.redis.hgetall(`image-cache:v1:job:${id}`);
    const fields = await stored();
    expect(`${Object.values(fields)}${Buffer.from(fields.order, 'base64')}`).not.toMatch(
      /sesame|someone/,
    );
    await restart();
    expect((await ended(id)).state).toBe('succeeded');
    expect(importer.import.mock.calls[1][2].auths).toEqual(auths);
    expect(await stored()).not.toHaveProperty('order');
  });

  it('fails a job, as retryable, that another cluster token cannot open', async () => {
    hangOnce();
    const { id } = await start('pull', { image: 'a' });
    await untilImports(1);
    await restart('another token');
    expect(await ended(id)).toMatchObject({ state: 'failed', error: { retryable: true } });
  });

  it('gives up on a job that keeps crashing it, but counts no orderly stop', async () => {
    importer.import.mockImplementation((...given) => hang(given[3]));
    const { id } = await start('pull', { image: 'a' });
    for (let stops = 0; stops <= MAX_STRIKES; stops++) {
      const waiting = expect(ended(id)).rejects.toMatchObject({ code: 'unavailable' });
      await jobs.runner.suspend();
      await waiting;
      await restart();
    }
    expect((await read(id)).job.state).toBe('running');
    for (let crashes = 0; crashes < MAX_STRIKES; crashes++) await restart();
    expect((await ended(id)).error).toMatchObject({
      message: expect.stringMatching(/crashed/),
      retryable: true,
    });
  });

  it('passes over a record that cannot be read', async () => {
    const { id } = await finish('pull', { image: 'a' });
    const newer = await finish('pull', { image: 'b' });
    await first.redis.hset(`image-cache:v1:job:${newer.id}`, 'job', '{"version": 99}');
    expect((await jobs.list('p', { limit: 10 })).jobs).toMatchObject([{ id }]);
  });

  it('goes on with the jobs that an earlier release kept in the object store', async () => {
    const done = { ...(await finish('pull', { image: 'a' })), id: 'done' };
    const images = { total: 2, succeeded: 0, failed: 0 };
    const cut = { ...done, id: 'cut', kind: 'prepare', state: 'running', images, endedAt: null };
    const request = api['template.prepare'].request.parse({ images: ['r.test/x', 'r.test/y'] });
    const sealedOrder = new SealedOrders('token').seal('p', 'cut', { kind: 'prepare', request });
    const report = {
      image: 'r.test/x',
      state: 'succeeded',
      imported: true,
      booted: true,
      templateId: 'x',
      error: null,
      durationMs: 1,
    };
    const entries = [{ source: 'platform', text: 'old' }];
    for (const [key, value] of Object.entries({
      'records/done': { project: 'p', job: done, sealedOrder: null, restarts: 0, strikes: 0 },
      'logs/done': { start: 0, entries, tasks: [] },
      'records/cut': { project: 'p', job: cut, sealedOrder, restarts: 0, strikes: 0 },
      'reports/cut.0': { reports: [report] },
    })) {
      objects.set(`jobs/${key}`, Buffer.from(JSON.stringify({ version: 1, ...value })));
    }
    importer.import.mockClear();
    await restart();
    expect(await read('done')).toMatchObject({ job: done, log: entries, eof: true });
    expect(await ended('cut')).toMatchObject({ state: 'succeeded', images: { succeeded: 2 } });
    expect([imported(), await fakeStore.list('jobs/records')]).toEqual([['r.test/y:latest'], []]);
  });
});

describe('two replicas', () => {
  const LEASE = { leaseMs: 1000 };
  /** Each run of an import says so, and waits to be let go. */
  function gatedImports() {
    const runs = [];
    importer.import.mockImplementation(async (_project, _source, _options, progress) => {
      progress.log(`run ${runs.length}`);
      progress.task({ id: 'layer', label: 'layer', doneBytes: 1, totalBytes: 2, state: 'running' });
      await untilAborted(new Promise((go) => runs.push({ go, progress })), progress.signal);
      return fakeImage();
    });
    return runs;
  }

  it('run a job once that both are given, and show and cancel it through either', async () => {
    const runs = gatedImports();
    const both = [first, await replica('b')];
    const order = { kind: 'pull', request: api['template.pull'].request.parse({ image: 'a' }) };
    const [{ id }] = await Promise.all(
      both.map(({ jobs }) => jobs.start({ project: 'p', operationId: 'twin' }, order)),
    );
    await untilImports(1);
    jobs = both.find(({ jobs }) => jobs.runner.count === 0).jobs;
    const page = await read(id);
    expect(page).toMatchObject({ log: [{ text: 'run 0' }], tasks: [{ doneBytes: 1 }] });
    runs[0].progress.log('more');
    expect((await read(id, { offset: page.next, waitMs: 60_000 })).log).toMatchObject([
      { text: 'more' },
    ]);
    expect((await jobs.list('p', { limit: 9, state: 'running' })).jobs).toMatchObject([{ id }]);
    expect((await jobs.cancel('p', id)).state).toBe('cancelled');
    expect([(await readAll(id)).log.length, runs.length]).toEqual([2, 1]);
  });

  it.each(['drains', 'dies'])(
    'hand a job over when its own %s, under a waiting reader',
    async (how) => {
      const runs = gatedImports();
      await first.kill();
      const [leaving, staying] = [await replica('a', LEASE), await replica('b', LEASE)];
      jobs = leaving.jobs;
      const { id } = await start('pull', { image: 'a' });
      await untilImports(1);
      jobs = staying.jobs;
      const { next } = await read(id);
      const [reading, ending] = [read(id, { offset: next, waitMs: 60_000 }), ended(id)];
      await (how === 'dies' ? leaving.kill() : leaving.jobs.runner.suspend());
      await reading;
      await untilImports(2);
      expect((await read(id, { offset: next })).log.at(-1).text).toBe('run 1');
      runs[1].go();
      expect((await ending).state).toBe('succeeded');
    },
  );

  it('let a replica that comes back too late name nothing and end nothing', async () => {
    const runs = gatedImports();
    await first.kill();
    const [stalled, other] = [await replica('a', LEASE), await replica('b', LEASE)];
    jobs = stalled.jobs;
    const { id } = await start('pull', { image: 'a' });
    await untilImports(1);
    await Promise.all([stalled.reviews.stop(), stalled.renewals.stop()]);
    await untilImports(2);
    runs[0].go();
    await waitFor(() => stalled.jobs.runner.count === 0);
    expect([calls.register.mock.calls, objects.size, (await read(id)).job.state]).toEqual([
      [],
      0,
      'running',
    ]);
    runs[1].go();
    expect((await other.jobs.get('p', { id, waitMs: 60_000 })).state).toBe('succeeded');
  });

  it('go on with a job while Redis is away, and end it when Redis is back', async () => {
    const runs = gatedImports();
    const other = await replica('b', LEASE);
    const { id } = await start('pull', { image: 'a' });
    await untilImports(1);
    await servers.redis.kill();
    runs[0].go();
    await expect(other.jobs.get('p', { id, waitMs: 0 })).rejects.toMatchObject({
      code: 'unavailable',
    });
    await servers.redis.restart();
    expect([(await ended(id)).state, runs.length]).toEqual(['succeeded', 1]);
  });
});

describe('a prepare', () => {
  it('reports once on each of thousands through a crash, and redoes none that it finished', async () => {
    const images = Array.from({ length: 3000 }, (_, n) => `r.test/image:${n}`);
    let isStuck = true;
    importer.import = vi.fn(async (_project, { reference }, _options, progress) => {
      if (reference.endsWith(':7')) throw new OffshootError('not_found', 'no such tag');
      if (isStuck && Number(reference.split(':')[1]) >= 1000) await hang(progress);
      return fakeImage();
    });
    const { id } = await start('prepare', { images: [...images, 'not valid', images[0]] });
    await waitFor(async () => (await read(id)).job.images.succeeded === 999);
    const before = await read(id);
    expect(before.tasks).toHaveLength(4);

    isStuck = false;
    importer.import.mockClear();
    await restart();
    expect(await ended(id)).toMatchObject({
      state: 'failed',
      images: { total: 3001, succeeded: 2999, failed: 2 },
      error: { message: '2 of 3001 images failed; the first is r.test/image:7: no such tag' },
    });
    expect(imported().sort()).toEqual(images.slice(1000).sort());
    await restart();
    const { reports, pages } = await readAll(id);
    expect(reports.map(({ image }) => image).sort()).toEqual([...images, 'not valid'].sort());
    expect(reports.slice(0, before.reports.length)).toEqual(before.reports);
    expect(pages.length).toBeGreaterThan(1);

    importer.import.mockClear();
    await finish('prepare', { images });
    expect(imported()).toEqual(['r.test/image:7']);
  });

  it('boots at its own sizes and changes no default, but imports anew for a smaller disk', async () => {
    const manifestDigest = `sha256:${'1'.repeat(64)}`;
    importer.import.mockResolvedValueOnce({ ...fakeImage(), manifestDigest });
    await finish('pull', { image: 'r.test/a:1', vcpus: 2, start: 'serve' });
    const { id } = await finish('prepare', {
      images: ['r.test/a:1'],
      memoryMib: 256,
      diskMib: 1024,
    });
    expect((await read(id)).reports).toMatchObject([{ imported: true, booted: true }]);
    expect(calls.prepare.mock.lastCall[0]).toMatchObject({
      image: { start: ['/bin/sh', '-c', 'serve'] },
      shape: { vcpus: 2, memoryMib: 256 },
      diskBytes: 1024 * MIB,
    });
    expect(catalogue.get('r.test/a:1').sizes).toEqual({ vcpus: 2 });
    expect(imported()).toEqual(['r.test/a:1', `r.test/a:1@${manifestDigest}`]);
  });

  it('calls no image failed that a cancel cut off', async () => {
    importer.import.mockImplementation((...given) => hang(given[3]));
    const { id } = await start('prepare', { images: ['a', 'b', 'c'], concurrency: 2 });
    await untilImports(2);
    expect(await jobs.cancel('p', id)).toMatchObject({
      state: 'cancelled',
      images: { succeeded: 0, failed: 0 },
    });
  });
});
