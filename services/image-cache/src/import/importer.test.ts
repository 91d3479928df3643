import { randomBytes } from 'node:crypto';
import { mkdirSync, readdirSync, readlinkSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { image as imageSchema, OffshootError } from '@offshoot/contracts';
import {
  blobsOf,
  digestOf,
  dockerArchive,
  makeImage,
  makeLayer,
  overlaybdLayer,
  tarOf,
  type TestImage,
} from '@offshoot/test-images';
import { scratchDir, waitFor } from '@offshoot/testing';
import { pino } from 'pino';
import { expect, onTestFinished, test } from 'vitest';
import type { LayerSource } from '../convert';
import { unwatched } from '../progress';
import { FakeRegistry } from './fake-registry';
import { Importer } from './importer';
import { Turns } from '../turns';

const MIB = 2 ** 20;
const layers = (['gzip', 'zstd', 'plain', 'gzip', 'gzip'] as const).map((compression) =>
  makeLayer([{ path: 'file', data: randomBytes(600_000) }], compression),
);
const image = makeImage({ layers });

/** Stands in for the converter: each chain is read once, and its blob is named by its bytes. */
class FakeConverter {
  readonly disksMib: number[] = [];
  neededMib = 0;
  afterFirstByte: () => unknown = () => undefined;
  private readonly chains = new Map<string, any>();
  private readonly turns = new Turns();

  async convert(project: string, sources: LayerSource[], diskBytes: number, { signal }: any) {
    this.disksMib.push(diskBytes / MIB);
    if (diskBytes < this.neededMib * MIB) throw new OffshootError('too_large', 'it does not fit');
    const blobs = [];
    let chain = project;
    for (const source of sources) {
      const key = (chain += source.diffId);
      blobs.push(
        await this.turns.run(
          key,
          signal,
          async () => this.chains.get(key) ?? this.read(key, source, signal),
        ),
      );
    }
    return blobs;
  }

  private async read(key: string, source: LayerSource, signal: AbortSignal) {
    const chunks = [];
    for await (const chunk of source.open(signal)) {
      if (chunks.push(chunk) === 1) await this.afterFirstByte();
    }
    const bytes = Buffer.concat(chunks);
    this.chains.set(key, { digest: digestOf(bytes), sizeBytes: bytes.length });
    return this.chains.get(key);
  }
}

async function setUp(images: TestImage[], more = {}) {
  const fake = await FakeRegistry.start(onTestFinished, images);
  const [dir, uploaded] = [scratchDir(onTestFinished), scratchDir(onTestFinished)];
  writeFileSync(join(dir, 'left-by-a-crash'), '');
  const converter = new FakeConverter();
  const uploads = { use: (_: string, digest: string, work: any) => work(join(uploaded, digest)) };
  const parts: any = {
    converter,
    uploads,
    turns: new Turns(),
    dir,
    insecureRegistries: [],
    env: {},
    log: pino({ enabled: false }),
  };
  const importer = new Importer({ ...parts, firstDelayMs: 1, ...more });
  const openScratch = () =>
    waitFor(() =>
      readdirSync('/proc/self/fd')
        .flatMap((fd) => tryReadlink(fd))
        .filter((path) => path.startsWith(dir)),
    );
  onTestFinished(async () => expect([...readdirSync(dir), ...(await openScratch())]).toEqual([]));
  return {
    dir,
    fake,
    converter,
    importer,
    openScratch,
    pull: ({ manifest } = images[0]!, options = {}, progress = unwatched) =>
      importer.import('p', { reference: `${fake.host}/app@${manifest.digest}` }, options, progress),
    upload(data: Buffer) {
      writeFileSync(join(uploaded, digestOf(data)), data);
      return digestOf(data);
    },
    downloads: (of = layers) => of.map(({ digest }) => fake.requestsFor(digest).length),
  };
}

function tryReadlink(fd: string): string[] {
  try {
    return [readlinkSync(`/proc/self/fd/${fd}`)];
  } catch {
    // The listing's own descriptor is closed by now.
    return [];
  }
}

const plainOf = (result: any) => result.layers.map(({ digest }: any) => digest);
const diffIds = layers.map(({ diffId }) => diffId);

test("an image's settings mean what they do in Docker", async () => {
  const config = {
    Env: ['A=1', 'UNSET', '=x', 'A=b=c', 'EMPTY='],
    User: '1000:1000',
    WorkingDir: 'app/',
    Entrypoint: 'run',
    Cmd: [],
    Labels: { a: 'b', c: null },
    ExposedPorts: { '53/udp': {} },
    OnBuild: ['RUN make'],
  };
  const large = makeImage({ layers: [], config: { Env: [`A=${'x'.repeat(200_000)}`] } });
  const { pull } = await setUp([makeImage({ layers: [], config }), large]);
  expect(imageSchema.parse(await pull())).toEqual({
    layers: [],
    diskBytes: 8192 * MIB,
    manifestDigest: makeImage({ layers: [], config }).manifest.digest,
    defaults: { user: '1000:1000', cwd: '/app', env: { A: 'b=c', EMPTY: '' } },
    config: {
      entrypoint: ['run'],
      cmd: null,
      shell: null,
      labels: { a: 'b', c: '' },
      ports: ['53/udp'],
      onBuild: ['RUN make'],
    },
    warmUp: [],
    start: null,
    ready: null,
  });
  await expect(pull(large)).rejects.toThrow(/environment .* more than 128 KiB/);
});

test('later layers download while the first is converted', async () => {
  const { pull, converter, downloads } = await setUp([image]);
  converter.afterFirstByte = () => waitFor(() => expect(downloads()).toEqual([1, 1, 1, 1, 1]));
  expect(plainOf(await pull())).toEqual(diffIds);
});

test.each([0, 1_300_000])(
  'scratch space of %i bytes is never exceeded',
  async (downloadAheadBytes) => {
    const { pull, converter, downloads, openScratch } = await setUp([image], {
      downloadAheadBytes,
    });
    const seen: number[] = [];
    converter.afterFirstByte = async () => seen.push((await openScratch()).length);
    expect(plainOf(await pull())).toEqual(diffIds);
    expect(Math.max(...seen)).toBeLessThanOrEqual(downloadAheadBytes / 600_000);
    expect(downloads()).toEqual([1, 1, 1, 1, 1]);
  },
);

test('layers are streamed if no scratch file can be made', async () => {
  const { pull, dir } = await setUp([makeImage({ layers: [] }), image]);
  await pull();
  rmdirSync(dir);
  expect(plainOf(await pull(image))).toEqual(diffIds);
  mkdirSync(dir);
});

test('imports of one image, or of one base, download each layer once', async () => {
  const tops = ['a', 'b', 'c'].map((path) => makeImage({ layers: [...layers, [{ path }]] }));
  const { pull, downloads, fake } = await setUp(tops);
  await Promise.all([pull(tops[0]), pull(tops[1]), pull(tops[0]), pull(tops[1])]);
  await pull(tops[2]);
  expect(downloads()).toEqual([1, 1, 1, 1, 1]);
  expect(fake.requestsFor(tops[0]!.config.digest)).toHaveLength(1);
});

test('a cancelled import ends at once, and one that waited for it goes on', async () => {
  const { pull, fake, downloads } = await setUp([image]);
  fake.behaviour = ({ url }, _, serve) => url.pathname.endsWith(layers[0]!.digest) || serve();
  const [first, second] = [new AbortController(), new AbortController()];
  const running = pull(image, {}, { ...unwatched, signal: first.signal });
  await waitFor(() => downloads()[0] === 1);
  const cancelWhenWaiting = (line: string) =>
    /waiting/.test(line) && second.abort(new Error('second'));
  await expect(
    pull(image, {}, { ...unwatched, signal: second.signal, log: cancelWhenWaiting }),
  ).rejects.toThrow('second');
  const third = pull();
  fake.behaviour = (_request, _response, serve) => serve();
  first.abort(new Error('first'));
  await expect(running).rejects.toThrow('first');
  expect(plainOf(await third)).toEqual(diffIds);
});

test('the usual disk is tried first, and a larger one only if need be', async () => {
  const { pull, converter } = await setUp([image]);
  expect((await pull(image, { diskMib: 512 })).diskBytes).toBe(512 * MIB);
  expect((await pull(image, { diskMib: 20_000 })).diskBytes).toBe(8192 * MIB);
  converter.neededMib = 10_000;
  await expect(pull()).rejects.toThrow(/set a disk size above 8192 MiB/);
  for (let time = 0; time < 2; time++)
    expect((await pull(image, { diskMib: 20_000 })).diskBytes).toBe(20_000 * MIB);
  expect(converter.disksMib).toEqual([512, 8192, 8192, 8192, 20_000, 20_000]);
});

test('uploads are read as a manifest with its blobs, or as an archive', async () => {
  const { importer, upload } = await setUp([]);
  for (const { data } of blobsOf(image)) upload(data);
  expect(
    plainOf(await importer.import('p', { upload: image.manifest.digest }, {}, unwatched)),
  ).toEqual(diffIds);
  const archive = upload(
    gzipSync(dockerArchive({ 'a:1': makeImage({ layers: [] }), 'b:1': image }), { level: 0 }),
  );
  expect(
    plainOf(await importer.import('q', { upload: archive, ref: 'b:1' }, {}, unwatched)),
  ).toEqual(diffIds);
  const junk = importer.import(
    'p',
    { upload: upload(randomBytes(5000).fill('x', 0, 1)) },
    {},
    unwatched,
  );
  await expect(junk).rejects.toMatchObject({ code: 'invalid_image' });
});

const annotated = (key: string, value: string) => {
  const layer = overlaybdLayer(Buffer.from('x'));
  return {
    ...layer,
    annotations: { ...layer.annotations, [`containerd.io/snapshot/overlaybd/${key}`]: value },
  };
};
const zeros = gzipSync(Buffer.alloc(MIB));

test.each([
  [/the content of layer 1 .* has the digest/, [{ ...layers[0]!, diffId: layers[1]!.diffId }]],
  [/the content of layer 1 .* has the digest/, [{ ...layers[0]!, diffId: layers[0]!.digest }]],
  [/the content of layer 1 .* has the digest/, [{ ...layers[2]!, diffId: layers[1]!.diffId }]],
  [
    /layer 1 .* unpacks to more than 4 MiB/,
    [makeLayer(Buffer.concat(Array(5).fill(zeros)), 'plain')],
  ],
  [/is a TurboOCI image/, [annotated('turbo-oci/target-digest', layers[0]!.digest)]],
  [/of type erofs/, [annotated('blob-fs-type', 'erofs;ro')]],
  [/mixes overlaybd layers with ordinary ones/, [annotated('blob-fs-type', 'ext4'), layers[0]!]],
  [
    /layer 2 .* is an overlaybd layer among ordinary ones/,
    [layers[0]!, makeLayer(tarOf([{ path: 'overlaybd.commit' }]))],
  ],
])('refuses with %s', async (why, bad) => {
  const { pull } = await setUp([makeImage({ layers: bad })]);
  await expect(pull(undefined, { diskMib: 2 })).rejects.toThrow(why);
});
