import {
  blobsOf,
  jsonBlob,
  makeImage,
  makeIndex,
  makeLayer,
  type TestImage,
  type TestIndex,
} from '@offshoot/test-images';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { resolveImage } from './resolve';

const image = (name: string, more = {}) => makeImage({ layers: [[{ path: name }]], ...more });
const [plain, v3, arm] = [image('plain'), image('v3'), image('arm', { architecture: 'arm64' })];

function resolve(root: TestImage | TestIndex, edit: (manifest: any) => void = () => undefined) {
  const blobs = new Map(blobsOf(root).map(({ digest, data }) => [digest, data]));
  async function* read({ digest }: { digest: string }) {
    yield blobs.get(digest) ?? Buffer.alloc(0);
  }
  const manifest = JSON.parse(root.manifest.data.toString());
  edit(manifest);
  return resolveImage(
    Buffer.from(JSON.stringify(manifest)),
    { manifest: read, config: read },
    'app',
  );
}

test.each<[string, Parameters<typeof makeIndex>[0]]>([
  [
    'the baseline CPU',
    [
      ['linux/arm64', arm],
      ['linux/amd64/v3', v3],
      ['linux/amd64', plain],
    ],
  ],
  [
    'the lowest variant',
    [
      ['linux/amd64/v3', v3],
      ['linux/amd64/v2', plain],
    ],
  ],
  [
    'no attestation',
    [
      ['unknown/unknown', v3],
      [null, plain],
    ],
  ],
  [
    'by the configuration',
    [
      [null, arm],
      [null, plain],
    ],
  ],
  [
    'inside nested indexes',
    [
      [null, makeIndex([['linux/arm64', arm]])],
      [null, makeIndex([['linux/amd64', plain]])],
    ],
  ],
])('picks %s', async (_, members) => {
  const { manifest, layers } = await resolve(makeIndex(members));
  expect(manifest.digest).toBe(plain.manifest.digest);
  expect(layers.map(({ diffId }) => diffId)).toEqual([plain.layers[0]!.diffId]);
});

test('names the platforms that it found instead', async () => {
  await expect(resolve(arm)).rejects.toThrow(
    'app is for linux/arm64, and sandboxes need linux/amd64',
  );
  const index = makeIndex([
    ['linux/arm/v7', arm],
    ['windows/amd64', plain],
    ['unknown/unknown', v3],
  ]);
  await expect(resolve(index)).rejects.toThrow(/is for windows\/amd64, linux\/arm\/v7, and/);
  await expect(resolve(makeIndex([['linux/amd64', arm]]))).rejects.toThrow(/is for linux\/arm64/);
});

test.each<[RegExp, (manifest: any) => void]>([
  [/schema 1/, (m) => (m.schemaVersion = 1)],
  [/both an index and a manifest/, (m) => (m.manifests = [])],
  [/describes no image/, (m) => delete m.config],
  [
    /not a container image, but .*helm/,
    (m) => (m.config.mediaType = 'application/vnd.cncf.helm.config.v1+json'),
  ],
  [/layer 1 of app is encrypted/, (m) => (m.layers[0].mediaType += '+encrypted')],
  [
    /foreign layer/,
    (m) => (m.layers[0].mediaType = 'application/vnd.docker.image.rootfs.foreign.diff.tar.gzip'),
  ],
  [/not a filesystem layer .*wasm/, (m) => (m.layers[0].mediaType = 'application/wasm')],
  [/layers.0.digest: must be "sha256:"/, (m) => (m.layers[0].digest = 'sha256:../../etc/passwd')],
  [/2 layers in its manifest, and 1 in/, (m) => m.layers.push(m.layers[0])],
  [/256 layers, and the most is 255/, (m) => (m.layers = Array(256).fill(m.layers[0]))],
  [/configuration of app is larger than/, (m) => (m.config.size = 1e9)],
  [/configuration of app is too long/, (m) => m.config.size--],
  [/configuration of app is truncated/, (m) => m.config.size++],
])('refuses with %s', async (why, edit) => {
  await expect(resolve(plain, edit)).rejects.toThrow(why);
});

test('gives up on indexes that nest without end', async () => {
  let root: TestImage | TestIndex = plain;
  for (let depth = 0; depth < 40; depth++) root = makeIndex([[null, root]]);
  await expect(resolve(root)).rejects.toThrow(/first 32 manifests/);
});

test('any value in any field gives an image or a clear refusal', async () => {
  const base = makeImage({
    layers: [makeLayer([])],
    config: { User: 'a', Cmd: ['b'], Labels: { c: 'd' } },
  });
  const change = (document: any, route: number[], value: unknown) => {
    for (const [depth, step] of route.entries()) {
      const keys = Object.keys(document);
      const key = keys[step % keys.length]!;
      if (depth === route.length - 1 || typeof document[key] !== 'object')
        return void (document[key] = value);
      document = document[key];
    }
  };
  await fc.assert(
    fc.asyncProperty(
      fc.boolean(),
      fc.array(fc.nat(), { minLength: 1, maxLength: 4 }),
      fc.jsonValue({ maxDepth: 2 }),
      async (inConfig, route, value) => {
        const document = JSON.parse(base.config.data.toString());
        if (inConfig) change(document, route, value);
        const config = jsonBlob(base.config.mediaType, document);
        await resolve({ ...base, config }, (manifest) => {
          Object.assign(manifest.config, { digest: config.digest, size: config.data.length });
          if (!inConfig) change(manifest, route, value);
        }).catch((error) => expect(['invalid_image', 'too_large']).toContain(error.code));
      },
    ),
    { seed: 1, numRuns: 500 },
  );
});
