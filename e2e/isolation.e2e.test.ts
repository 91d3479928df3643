// Two projects, and every subject and route: the second names all that the first has, and gets none of it.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { buffer, json } from 'node:stream/consumers';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { WebSocket } from 'ws';
import { checkoutRoot } from '@offshoot/assets';
import { api, SCOPES, streamRoutes } from '@offshoot/contracts';
import { uploadSourceOf } from '@offshoot/sdk';
import { busybox, dockerArchive, makeImage, tarOf } from '@offshoot/test-images';
import { startStack, waitFor } from '@offshoot/testing';

const hex = (bytes) => randomBytes(bytes).toString('hex');
const archive = dockerArchive({ 'a:1': makeImage({ layers: [busybox()] }) });
let stack, alpha, theirs, before, ownLink, betaKey;
const beta = {};

/** Names of the same shapes that belong to nobody. */
const nobodys = {
  volume: 'no-volume',
  secret: 'no-secret',
  artifactId: hex(10),
  groupId: hex(10),
  project: 'nobody',
  id: hex(10),
  commandId: hex(10),
  watchId: hex(10),
  jobId: hex(10),
  image: 'no-image',
  imageId: hex(10),
  snapshot: 'no-snapshot',
  snapshotId: hex(10),

  digest: `sha256:${hex(32)}`,
  context: `sha256:${hex(32)}`,
  traceId: hex(16),
  keyId: hex(10),
};

const HIDDEN = 'not_found';
const FOR_OPERATORS = 'permission_denied';
/** The name is taken for an image's, and a test's stack has a closed proxy before every registry. */
const SOUGHT_ELSEWHERE = 'unavailable';
/** It succeeds, and shows nothing of theirs. */
const OWN = 'ok';

const onSandbox = (more = {}) => [HIDDEN, ({ id }) => ({ id, ...more })];
const onFile = (more = {}) => onSandbox({ path: '/tmp/file', ...more });
const onCommand = (more = {}) => [HIDDEN, ({ id, commandId }) => ({ id, commandId, ...more })];
const onWatch = [HIDDEN, ({ id, watchId }) => ({ id, watchId })];
const onGroup = (more = {}) => [HIDDEN, ({ groupId }) => ({ id: groupId, ...more })];
const onJob = [HIDDEN, ({ jobId }) => ({ id: jobId })];
const onProject = (more = {}) => [HIDDEN, ({ project }) => ({ project, ...more })];
const onTemplates = (request) =>
  ['image', 'imageId', 'snapshot', 'snapshotId'].map((kind) => [HIDDEN, (of) => request(of[kind])]);
const plain = (outcome, request = {}) => [outcome, () => request];
const usage = (more = {}) => [
  onProject(more),
  plain(OWN, { template: 'their-image', ...more }),
  [OWN, ({ id }) => ({ sandboxId: id, ...more })],
  [OWN, ({ groupId }) => ({ groupId, ...more })],
  plain(FOR_OPERATORS, { allProjects: true, ...more }),
];

/** For each operation: pairs of an outcome, and a request made of somebody's names. */
const OPERATIONS = {
  'sandbox.create': [
    ...onTemplates((template) => ({ template })),
    [HIDDEN, ({ secret }) => ({ template: 'base', secrets: [secret] })],
    ...['write', 'read', 'copy'].map((mode) => [
      HIDDEN,
      ({ volume }) => ({ template: 'base', volumes: [{ name: volume, path: '/data', mode }] }),
    ]),
  ],
  'sandbox.get': [onSandbox()],
  'sandbox.list': [plain(OWN), plain(OWN, { labels: { owner: 'alpha' } })],
  'sandbox.timeout': [onSandbox({ timeoutMs: 1 })],
  'sandbox.update': [onSandbox({ network: { mode: 'off' } })],
  'sandbox.metrics': [onSandbox()],
  'sandbox.pause': [onSandbox()],
  'sandbox.resume': [onSandbox({ recover: true })],
  'sandbox.fork': [onSandbox()],
  'sandbox.snapshot': [onSandbox({ name: 'stolen' })],
  'sandbox.checkpoint': [onSandbox()],
  'sandbox.delete': [onSandbox()],
  'sandbox.rewind': [onSandbox({ step: 0 })],
  'sandbox.grade': [
    onSandbox({ script: 'cat /tmp/file' }),
    [HIDDEN, ({ context }) => ({ id: nobodys.id, script: 'true', archive: context })],
  ],
  'history.list': [onSandbox()],
  'history.get': [onSandbox({ step: 0 })],
  'history.export': [onSandbox()],
  'history.record': [onSandbox()],
  'history.diff': [onSandbox({ from: 0, to: 0 })],
  'history.patch': [onSandbox({ from: 0, to: 0 })],
  'group.create': [
    ...onTemplates((template) => ({ template, count: 1 })),
    [HIDDEN, ({ id }) => ({ from: id, count: 1 })],
    [HIDDEN, ({ secret }) => ({ template: 'base', count: 1, secrets: [secret] })],
  ],
  'group.get': [onGroup()],
  'group.list': [plain(OWN)],
  'group.update': [onGroup({ timeoutMs: 1 })],
  'group.delete': [onGroup()],
  'group.exec': [onGroup({ script: 'true' })],
  'sandbox.exec': [onSandbox({ script: 'rm /tmp/file' })],
  'command.start': [onSandbox({ script: 'rm /tmp/file' })],
  'command.read': [onCommand()],
  'command.write': [onCommand({ close: true })],
  'command.signal': [onCommand()],
  'command.resize': [onCommand({ cols: 1, rows: 1 })],
  'command.list': [onSandbox()],
  'shell.list': [onSandbox()],
  'shell.close': [onSandbox({ name: 'main' })],
  'file.read': [onFile()],
  'file.write': [onFile({ data: 'theirs no more' })],
  'file.stat': [onFile()],
  'file.list': [onSandbox({ path: '/tmp' })],
  'file.mkdir': [onSandbox({ path: '/tmp/folder' })],
  'file.change': [onFile({ mode: 0 })],
  'file.symlink': [onSandbox({ path: '/tmp/link', target: '/' })],
  'file.move': [onSandbox({ from: '/tmp/file', to: '/tmp/moved' })],
  'file.remove': [onFile()],
  'watch.start': [onFile()],
  'watch.read': [onWatch],
  'watch.stop': [onWatch],
  'port.url': [onSandbox({ port: 8000 })],
  'port.set': [onSandbox({ port: 8000, public: true })],
  'template.list': [plain(OWN)],
  'template.get': onTemplates((name) => ({ name })),
  'template.tag': onTemplates((name) => ({ name, as: 'stolen' })),
  'template.delete': onTemplates((name) => ({ name })),
  'template.pull': [[HIDDEN, ({ digest }) => ({ upload: digest, name: 'stolen', waitMs: 60_000 })]],
  'template.build': [
    [HIDDEN, ({ context }) => ({ name: 'stolen', from: 'scratch', context, waitMs: 60_000 })],
    [SOUGHT_ELSEWHERE, ({ imageId }) => ({ name: 'stolen', from: imageId, waitMs: 60_000 })],
  ],
  'template.prepare': [[SOUGHT_ELSEWHERE, ({ image }) => ({ images: [image], waitMs: 60_000 })]],
  'job.get': [onJob],
  'job.read': [onJob],
  'job.cancel': [onJob],
  'job.list': [[OWN, () => ({ state: 'succeeded' })]],
  'upload.missing': [[OWN, ({ digest }) => ({ digests: [digest] })]],
  'upload.write': [[OWN, ({ digest }) => ({ digest, sizeBytes: archive.length, data: '' })]],
  'volume.create': [
    [HIDDEN, ({ id, volume }) => ({ name: 'stolen', from: { sandboxId: id, volume } })],
  ],
  'volume.get': [[HIDDEN, ({ volume }) => ({ name: volume })]],
  'volume.delete': [[HIDDEN, ({ volume }) => ({ name: volume })]],
  'volume.list': [plain(OWN)],
  'artifact.create': [onFile()],
  'artifact.link': [[HIDDEN, ({ artifactId }) => ({ id: artifactId })]],
  'artifact.delete': [[HIDDEN, ({ artifactId }) => ({ id: artifactId })]],
  'artifact.list': [plain(OWN)],
  'secret.set': [['invalid_request', ({ secret }) => ({ name: secret, hosts: ['evil.test'] })]],
  'secret.delete': [[HIDDEN, ({ secret }) => ({ name: secret })]],
  'secret.list': [plain(OWN)],
  'trace.get': [[HIDDEN, ({ traceId }) => ({ traceId })]],
  'usage.get': usage(),
  'usage.report': usage({ by: ['project', 'sandbox', 'template'] }),
  'rate.list': [plain(OWN)],
  'rate.set': [plain(FOR_OPERATORS, { vcpuHourUsd: '0' })],
  'project.list': [plain(OWN)],
  'project.create': [[FOR_OPERATORS, ({ project }) => ({ name: project })]],
  'quota.get': [onProject()],
  'quota.set': [[FOR_OPERATORS, ({ project }) => ({ project, sandboxes: 0 })]],
  'key.create': [onProject(), [HIDDEN, ({ id }) => ({ sandboxId: id })]],
  'key.list': [onProject(), plain(OWN), [HIDDEN, ({ keyId }) => ({ after: keyId })]],
  'key.revoke': [[HIDDEN, ({ keyId }) => ({ id: keyId })]],
  'audit.list': [onProject(), plain(OWN, { kind: 'admin' })],
  'node.list': [plain(FOR_OPERATORS)],
  'node.drain': [plain(FOR_OPERATORS, { id: 'node-1' })],
  'node.undrain': [plain(FOR_OPERATORS, { id: 'node-1' })],
  'node.remove': [plain(FOR_OPERATORS, { id: 'node-1' })],
  'store.status': [plain(FOR_OPERATORS)],
  'store.collect': [plain(FOR_OPERATORS)],
};

const ROUTES = {
  artifact: [
    'unauthenticated',
    async ({ project, artifactId: id }) => {
      const link = new URL(ownLink);
      for (const [name, value] of Object.entries({ project, id }))
        link.searchParams.set(name, value);
      throw (await (await fetch(link)).json()).error;
    },
  ],
  download: [HIDDEN, ({ id }) => beta.http.download({ id, path: '/tmp/file' })],
  upload: [HIDDEN, ({ id }) => beta.http.upload({ id, path: '/tmp/file' }, 'theirs no more')],
  tunnel: [HIDDEN, ({ id }) => beta.http.tunnel({ id, port: 8000 })],
  desktop: [
    HIDDEN,
    async ({ id }) => {
      const url = `${stack.variables.OFFSHOOT_URL}/console/desktop?id=${id}`;
      const socket = new WebSocket(url, ['vnc', `key.${Buffer.from(betaKey).toString('hex')}`]);
      const [, response] = await once(socket, 'unexpected-response');
      throw (await json(response)).error;
    },
  ],
  // Knowing a digest is not having the file.
  uploadByDigest: [
    'invalid_request',
    ({ context }) =>
      beta.http.uploadMissing([{ digest: context, sizeBytes: 1, open: () => [Buffer.from('x')] }]),
  ],
};

/** A job that starts may fail later, and a prepare reports on each image. */
async function answerOf(attempt) {
  try {
    const result = await attempt;
    if (!result.kind || !result.state)
      return { outcome: OWN, text: JSON.stringify({ ...result, to: null }) };
    const { job, reports } = await beta.http.call('job.read', { id: result.id });
    const error = reports[0]?.error ?? job.error;
    return { outcome: error?.code ?? OWN, text: error?.message };
  } catch (error) {
    return { outcome: error.code, text: error.message };
  }
}

/** What is theirs must look just like what is nobody's. */
async function expectHidden(outcome, send, named = '') {
  const [real, unreal] = [await answerOf(send(theirs)), await answerOf(send(nobodys))];
  expect(real.outcome, real.text).toBe(outcome);
  const renamed = Object.keys(theirs)
    .sort((a, b) => theirs[b].length - theirs[a].length)
    .reduce((text, name) => text.replaceAll(theirs[name], nobodys[name]), real.text);
  expect({ ...real, text: renamed }).toEqual(unreal);
  if (outcome !== OWN) return;
  for (const name of Object.values(theirs).filter((each) => !named.includes(each))) {
    expect(real.text).not.toContain(name);
  }
}

async function holdings() {
  const { id } = theirs;
  const { keys } = await alpha.call('key.list', {});
  const { commands } = await alpha.call('command.list', { id });
  const { state, publicPorts, deadline, epoch, network } = await alpha.call('sandbox.get', { id });
  return {
    keys,
    commands,
    state,
    publicPorts,
    deadline,
    epoch,
    network,
    file: `${await buffer(await alpha.download({ id, path: '/tmp/file' }))}`,
    files: (await alpha.call('file.list', { id, path: '/tmp' })).entries.map(({ name }) => name),
    templates: (await alpha.call('template.list', {})).templates.map(({ name }) => name),
    shells: await alpha.call('shell.list', { id }),
    watch: await alpha.call('watch.read', { id, watchId: theirs.watchId }),
    missing: await alpha.call('upload.missing', { digests: [theirs.digest, theirs.context] }),
    lists: await Promise.all(
      ['volume', 'artifact', 'secret', 'group'].map((kind) => alpha.call(`${kind}.list`, {})),
    ),
    quota: (await alpha.call('quota.get', {})).quota,
  };
}

beforeAll(async () => {
  stack = await startStack({ booted: true });
  const scopes = SCOPES.filter((scope) => scope !== 'operator');
  const [key, other] = await Promise.all(
    ['alpha', 'beta'].map(async (name) => {
      await stack.client.call('project.create', { name });
      return stack.client.call('key.create', { project: name, scopes });
    }),
  );
  betaKey = other.secret;
  alpha = await stack.connect('http', 0, key.secret);
  for (const door of ['nats', 'http']) beta[door] = await stack.connect(door, 0, other.secret);

  const sources = await Promise.all(
    [archive, tarOf([{ path: 'plans', data: 'secret' }])].map((bytes) => uploadSourceOf(bytes)),
  );
  await alpha.uploadMissing(sources);
  const [digest, context] = sources.map((source) => source.digest);
  const job = await alpha.call('template.pull', {
    upload: digest,
    name: 'their-image',
    waitMs: 600_000,
  });
  await alpha.call('volume.create', { name: 'their-volume', sizeMib: 64 });
  await alpha.call('secret.set', { name: 'their-secret', value: hex(8), hosts: ['api.test'] });
  const volumes = [{ name: 'their-volume', path: '/data' }];
  const source = await alpha.call('sandbox.create', { template: 'base' });
  const snapshot = await alpha.call('sandbox.snapshot', { id: source.id, name: 'their-snapshot' });
  await alpha.call('sandbox.delete', { id: source.id });
  const own = await beta.http.call('sandbox.create', { template: 'base' });
  ownLink = (await beta.http.call('artifact.create', { id: own.id, path: '/etc/hostname' })).url;
  await beta.http.call('sandbox.delete', { id: own.id });
  const traceId = hex(16);
  const { id } = await alpha.call(
    'sandbox.create',
    { template: 'base', labels: { owner: 'alpha' }, volumes },
    { traceparent: `00-${traceId}-${hex(8)}-01`, idempotencyKey: 'first' },
  );
  await alpha.call('sandbox.exec', { id, script: 'echo theirs >/tmp/file', shell: 'main' });
  const artifact = await alpha.call('artifact.create', { id, path: '/tmp/file' });
  theirs = {
    volume: 'their-volume',
    secret: 'their-secret',
    artifactId: artifact.id,
    project: 'alpha',
    id,
    jobId: job.id,
    digest,
    context,
    traceId,
    keyId: key.id,
    image: 'their-image',
    snapshot: 'their-snapshot',
    snapshotId: snapshot.id,
    imageId: (await alpha.call('template.get', { name: 'their-image' })).id,
    commandId: (await alpha.call('command.start', { id, script: 'cat', openStdin: true }))
      .commandId,
    groupId: (await alpha.call('group.create', { template: 'base', count: 1 })).id,
    watchId: (await alpha.call('watch.start', { id, path: '/tmp' })).watchId,
  };
  await waitFor(async () => (await alpha.call('usage.get', {})).runningSeconds > 0);
  expect((await alpha.call('trace.get', { traceId })).spans).not.toEqual([]);
  before = await holdings();
});
afterAll(async () => {
  await alpha?.call('group.delete', { id: theirs?.groupId }).catch(() => undefined);
  await alpha?.call('sandbox.delete', { id: theirs?.id }).catch(() => undefined);
  await Promise.all([alpha, beta.nats, beta.http].map((client) => client?.close()));
  await stack?.stop();
});

test('the tables leave out no subject and no route', () => {
  expect(Object.keys(OPERATIONS).sort()).toEqual(Object.keys(api).sort());
  expect(Object.keys(ROUTES).sort()).toEqual(
    ['artifact', 'desktop', ...Object.keys(streamRoutes)].sort(),
  );
  const dir = join(checkoutRoot(), 'services/gateway/src');
  const routes = readdirSync(dir, { recursive: true })
    .filter((name) => /(?<!\.test)\.ts$/.test(name))
    .flatMap((name) => [
      ...readFileSync(join(dir, name), 'utf8').matchAll(/\bapp\.\w+\(\s*([^,]*)/g),
    ])
    .map(([, path]) => path);
  expect(
    routes
      .filter((path) => !/^(streamRoutes|artifactRoute)\b/.test(path))
      .sort()
      .reverse(),
  ).toEqual([
    // e2e/e2b has the table of its routes.
    expect.stringMatching(/^door\)/),
    "'/v1/:resource/:verb'",
    "'/console/events'",
    // The console's files, which hold no data.
    "'/console'",
    "'/'",
  ]);
});

describe.each(['nats', 'http'])('over %s', (door) => {
  test.each(Object.keys(OPERATIONS))("%s gives nothing of another project's", async (name) => {
    for (const [outcome, request] of OPERATIONS[name]) {
      const send = (names) => beta[door].call(name, request(names));
      await expectHidden(outcome, send, JSON.stringify(request(theirs)));
    }
  });
});

test.each(Object.keys(ROUTES))("the route %s gives nothing of another project's", (name) =>
  expectHidden(...ROUTES[name]),
);

test("the console's events hold none of another project's", async () => {
  const { body } = await fetch(`${stack.variables.OFFSHOOT_URL}/console/events`, {
    headers: { authorization: `Bearer ${betaKey}` },
  });
  const ids: string[] = [];
  for (const client of [alpha, beta.http]) {
    const { id } = await client.call('sandbox.create', { template: 'base' });
    await client.call('sandbox.delete', { id });
    ids.push(id);
  }
  let heard = '';
  for await (const text of body.pipeThrough(new TextDecoderStream())) {
    if ((heard += text).includes('"deleted"') && heard.includes(ids[1])) break;
  }
  expect(ids.map((id) => heard.includes(id))).toEqual([false, true]);
});

test('names and idempotency keys are each project’s own, and the root key is of the default project', async () => {
  const own = await beta.nats.call(
    'sandbox.create',
    { template: 'base' },
    { idempotencyKey: 'first' },
  );
  expect(own).toMatchObject({ project: 'beta', labels: {} });
  const named = await beta.nats.call('sandbox.snapshot', { id: own.id, name: theirs.snapshot });
  expect(named.id).not.toBe(theirs.snapshotId);
  await beta.nats.call('secret.set', { name: theirs.secret, value: hex(8), hosts: ['evil.test'] });
  await beta.nats.call('volume.create', { name: theirs.volume, sizeMib: 64 });
  await beta.nats.call('volume.delete', { name: theirs.volume });
  const { rows } = await beta.nats.call('usage.report', { by: ['project', 'sandbox'] });
  expect(JSON.stringify(rows)).not.toMatch(new RegExp(`alpha|${theirs.id}`));
  await beta.nats.call('template.delete', { name: theirs.snapshot });
  await beta.nats.call('sandbox.delete', { id: own.id });
  expect((await stack.client.call('sandbox.list', {})).sandboxes).toEqual([]);
  await expect(stack.exec(theirs.id, 'true')).rejects.toMatchObject({ code: HIDDEN });
});

test('after all that, the first project has what it had', async () => {
  expect(await holdings()).toEqual(before);
  expect(before).toMatchObject({ file: 'theirs\n', state: 'running', missing: { missing: [] } });
});
