import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { blockdBinary } from '@offshoot/assets';
import { describeFile } from '@offshoot/blob-cache';
import { openObjectStore } from '@offshoot/object-store';
import { collect } from '@offshoot/oci';
import {
  blobsOf,
  makeImage,
  makeLayer,
  makeOverlaybdLayers,
  OVERLAYBD_DISK_MIB,
  overlaybdLayer,
  type Layer,
} from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import { pino } from 'pino';
import { beforeAll, expect, onTestFinished, test } from 'vitest';
import { unwatched as watcher } from '../progress';
import { Turns } from '../turns';
import { Externals } from './externals';
import { FakeRegistry } from './fake-registry';
import { Importer } from './importer';

const unwatched = { ...watcher, keep: async () => undefined };
let lower: Layer;
let upper: Layer;
beforeAll(async () => {
  [lower, upper] = await makeOverlaybdLayers(
    [{ path: 'noise', data: randomBytes(2_000_000) }],
    'upper',
  );
});

async function setUp(layers: Layer[]) {
  const image = makeImage({ layers });
  const fake = await FakeRegistry.start(onTestFinished, [image]);
  const home = scratchDir(onTestFinished);
  const store = openObjectStore(pathToFileURL(join(home, 'store')).href);
  const options = { insecureRegistries: [], env: { DOCKER_CONFIG: home }, firstDelayMs: 1 };
  const externalsWith = (clusterToken: string) =>
    new Externals({ ...options, store, clusterToken });
  const copied: string[] = [];
  const importer = new Importer({
    ...options,
    externals: externalsWith('token'),
    converter: { convert: () => expect.unreachable() },
    blobs: { put: (path) => (copied.push(path), describeFile(path)) },
    uploads: { use: (_, digest, work) => work(join(home, digest)) },
    turns: new Turns(),
    dir: join(home, 'scratch'),
    blockdBinary: blockdBinary(),
    log: pino({ enabled: false }),
  });
  onTestFinished(() => expect(readdirSync(join(home, 'scratch'))).toEqual([]));
  return {
    image,
    fake,
    home,
    importer,
    copied,
    records: () => store.list('externals/sha256'),
    pull: ({ project = 'p', host = fake.host, name = 'app', auth = undefined as any } = {}) =>
      importer.import(
        project,
        { reference: `${host}/${name}` },
        { auths: auth && { [host]: auth } },
        unwatched,
      ),
    /** As a process that has just started would. */
    async read(blob: any, clusterToken = 'token') {
      const origin = await externalsWith(clusterToken).find(blob);
      const read = () => collect(origin!(blob, 1000, 50, unwatched.signal), 50, '');
      await read();
      // Whatever it took to find a way in, the next read is one request.
      const before = fake.requests.length;
      const bytes = await read();
      expect(fake.requests).toHaveLength(before + 1);
      return bytes;
    },
  };
}

test('a layer has one name in a project and registry, and another anywhere else', async () => {
  const trace = overlaybdLayer(Buffer.from('trace'));
  trace.annotations!['containerd.io/snapshot/overlaybd/acceleration-layer'] = 'yes';
  const { image, fake, pull, read, copied } = await setUp([lower, upper, trace]);
  const { layers, diskBytes } = await pull();
  expect([layers.length, diskBytes, copied]).toEqual([2, OVERLAYBD_DISK_MIB * 2 ** 20, []]);
  expect((await pull({ name: 'other' })).layers).toEqual(layers);

  const elsewhere = await FakeRegistry.start(onTestFinished, [image]);
  const others = [await pull({ project: 'q' }), await pull({ host: elsewhere.host })];
  const names = [lower, layers[0], ...others.map((other) => other.layers[0])].map(
    (blob) => blob!.digest,
  );
  expect(new Set(names).size).toBe(4);

  elsewhere.requests.length = 0;
  fake.behaviour = ({ url }, response, serve) =>
    url.pathname.includes('/other/') ? response.writeHead(404).end() : serve();
  expect(await read(layers[0])).toEqual(lower.data.subarray(1000, 1050));
  expect(elsewhere.requests).toEqual([]);
});

test("a request's credentials are stored sealed, and the service's own stand in for the operator's", async () => {
  const { fake, home, pull, read, records } = await setUp([lower]);
  let password = 'hunter2';
  fake.behaviour = ({ headers }, response, serve) =>
    headers.authorization === `Basic ${btoa(`me:${password}`)}`
      ? serve()
      : response.writeHead(401, { 'www-authenticate': 'Basic' }).end();
  const [blob] = (await pull({ project: 'default', auth: { username: 'me', password } })).layers;
  const path = join(home, 'store', (await records())[0]!);
  const record = readFileSync(path, 'utf8');
  expect(record).not.toContain(password);
  expect(await read(blob)).toHaveLength(50);
  const refusal = {
    code: 'permission_denied',
    retryable: false,
    message: expect.stringContaining('pulled again'),
  };
  await expect(read(blob, 'another token')).rejects.toMatchObject(refusal);

  writeFileSync(path, record.replace('"name":"app"', '"name":"altered"'));
  await expect(read(blob)).rejects.toMatchObject(refusal);
  writeFileSync(path, record);
  const [tenants] = (await pull({ auth: { username: 'me', password } })).layers;
  password = 'changed';
  writeFileSync(
    join(home, 'config.json'),
    JSON.stringify({ auths: { [fake.host]: { username: 'me', password } } }),
  );
  expect(await read(blob)).toHaveLength(50);
  await expect(read(tenants)).rejects.toMatchObject(refusal);
});

test('no record is made unless the registry serves every layer by range', async () => {
  const { fake, pull, records } = await setUp([lower, upper]);
  fake.behaviour = ({ url }, response, serve) =>
    url.pathname.endsWith(upper.digest) ? response.writeHead(404).end() : serve();
  await expect(pull()).rejects.toMatchObject({ code: 'not_found' });
  fake.behaviour = ({ url }, response, serve) =>
    url.pathname.endsWith(lower.digest) ? response.end(lower.data) : serve();
  await expect(pull()).rejects.toThrow(/ignores range requests/);
  expect(await records()).toEqual([]);
});

test.each<[string, () => Buffer, RegExp]>([
  ['noise', () => randomBytes(200_000), /cannot be read/],
  ['nothing', () => Buffer.alloc(0), /cannot be read/],
  ['half a layer', () => lower.data.subarray(0, 1_000_000), /cannot be read/],
])('%s is no overlaybd layer', async (_, data, why) => {
  const { pull, records } = await setUp([overlaybdLayer(data())]);
  await expect(pull()).rejects.toMatchObject({
    code: 'invalid_image',
    message: expect.stringMatching(why),
  });
  expect(await records()).toEqual([]);
});

test('layers from an upload, or that a copying tool has compressed, are stored as they were', async () => {
  const compressed = { ...makeLayer(upper.data), annotations: upper.annotations };
  const { image, home, importer, pull, copied } = await setUp([lower, compressed]);
  const [lowerBlob, upperBlob] = [lower, upper].map(({ digest, data }) => ({
    digest,
    sizeBytes: data.length,
  }));
  expect((await pull()).layers[1]).toEqual(upperBlob);
  expect(copied).toHaveLength(1);
  for (const { digest, data } of blobsOf(image)) writeFileSync(join(home, digest), data);
  const { layers } = await importer.import('p', { upload: image.manifest.digest }, {}, unwatched);
  expect(layers).toEqual([lowerBlob, upperBlob]);
});
