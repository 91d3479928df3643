// `npm run formats:record -- NAME`: has this release store a little of everything, as a fixture.
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { SharedBoot } from '@offshoot/contracts';
import type { OperationName, RequestOf } from '@offshoot/sdk';
import { makeImage, writeLayout } from '@offshoot/test-images';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { create } from 'tar';
import { uploaded } from '../bench/measure';
import { FILES, FIXTURES, type Recorded } from './fixture';

/** The disk of `base` is larger, and is made again from the assets. */
const MAX_FILE_BYTES = 2 ** 20;
const KEPT = [
  'stack.json',
  'redis',
  'nats',
  'store',
  'image-cache/replica.json',
  'nodes/node-1/layers',
  'nodes/node-1/snapshots',
];

const name = process.argv[2] ?? '';
if (!/^[\w.-]+$/.test(name))
  throw new Error('give the fixture a name, such as that of the release');
if (existsSync(join(FIXTURES, `${name}.json`)))
  throw new Error(`${name} is recorded, and must stay as it is`);

async function pullTinyImage(stack: Stack): Promise<void> {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-image-'));
  writeLayout(dir, {
    tiny: makeImage({ layers: [[{ path: FILES.image.slice(1), data: FILES.image }]] }),
  });
  await stack.cli(
    'template',
    'pull',
    `oci:${dir}`,
    ...'--name tiny --disk 64 --memory 128'.split(' '),
  );
  rmSync(dir, { recursive: true });
}

async function fill(stack: Stack): Promise<Recorded> {
  const { client } = stack;
  await pullTinyImage(stack);
  await client.call('rate.set', { vcpuHourUsd: '36' });
  await client.call('project.create', { name: 'lab' });
  const { secret: apiKey } = await client.call('key.create', { project: 'lab' });
  await client.call('secret.set', {
    name: 'token',
    value: 'not a real secret',
    hosts: ['example.test'],
  });
  await client.call('volume.create', { name: 'data', sizeMib: 64 });

  const tiny = { template: 'tiny', timeoutMs: null };
  const volumes = [{ name: 'data', path: '/data' }];
  const writer = await stack.create({ ...tiny, volumes });
  await client.call('file.write', { id: writer, path: FILES.volume, data: FILES.volume });
  await client.call('sandbox.delete', { id: writer });
  const id = await stack.create({ ...tiny, labels: { kept: 'disk' } });
  await client.call('file.write', { id, path: FILES.own, data: FILES.own });
  const artifact = await client.call('artifact.create', { id, path: FILES.own });
  await client.call('sandbox.snapshot', { id, name: 'named', durable: true });
  await client.call('sandbox.pause', { id, diskOnly: true, durable: true });
  const group = await client.call('group.create', { ...tiny, count: 1, history: true });
  const member = group.members[0]?.id ?? '';
  await client.call('history.record', { id: member });
  await client.call('sandbox.pause', { id: member, durable: true });
  await uploaded({ stack });
  await waitFor(async () => (await client.call('usage.get', {})).sandboxes === 3);

  const answers: Recorded['answers'] = [];
  async function note<Name extends OperationName>(name: Name, request: RequestOf<Name>) {
    answers.push([name, request, await client.call(name, request)]);
  }
  for (const list of [
    'sandbox',
    'volume',
    'artifact',
    'secret',
    'project',
    'rate',
    'group',
  ] as const)
    await note(`${list}.list`, {});
  for (const template of ['tiny', 'named']) await note('template.get', { name: template });
  for (const sandboxId of [writer, id]) await note('usage.get', { sandboxId });
  await note('history.list', { id: member });
  await note('audit.list', { project: 'lab' });
  return { version: 1, answers, sandboxId: id, artifactId: artifact.id, apiKey };
}

/** What a small fixture cannot hold: guests' memory, and a node's copy of each snapshot that has some. */
function namesOfMemory(home: string): string[] {
  const read = <Stored>(folder: string) =>
    readdirSync(join(home, folder)).map(
      (file) => JSON.parse(readFileSync(join(home, folder, file), 'utf8')) as Stored,
    );
  const boots = read<SharedBoot>('store/boots');
  const stored = read<{ content: { snapshot: Pick<SharedBoot, 'manifest'> } }>('store/snapshots');
  const manifests = [...boots, ...stored.map(({ content }) => content.snapshot)].map(
    (it) => it.manifest,
  );
  const digests = boots.flatMap(({ startup }) => startup?.pack.blob.digest ?? []);
  const names = manifests.flatMap(({ id, memory }) => [
    ...(memory.length > 0 ? [`node-1/snapshots/${id}`] : []),
    ...memory.flatMap((layer) => [layer.id, layer.digest ?? layer.id]),
  ]);
  return [...digests, ...names].map((name) => name.replace('sha256:', ''));
}

const stack = await startStack({ env: { OFFSHOOT_POOL_SIZE: '0' } });
try {
  const recorded = await fill(stack);
  await stack.down();
  const leftOut = ['server.conf', ...namesOfMemory(stack.home)];
  const isKept = (path: string, { size = 0 }: { size?: number }) =>
    size <= MAX_FILE_BYTES && !leftOut.some((name) => path.includes(name));
  const file = join(FIXTURES, `${name}.tar.gz`);
  await create({ file, cwd: stack.home, gzip: { level: 9 }, portable: true, filter: isKept }, KEPT);
  writeFileSync(join(FIXTURES, `${name}.json`), `${JSON.stringify(recorded, null, 2)}\n`);
} finally {
  await stack.stop();
}
