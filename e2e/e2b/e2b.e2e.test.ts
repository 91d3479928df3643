// E2B's published SDKs, unchanged, with nothing but the variables of `offshoot env`.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, writeFileSync } from 'node:fs';
import { get } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import {
  AuthenticationError,
  CommandExitError,
  FileNotFoundError,
  InvalidArgumentError,
  Sandbox,
  SandboxNotFoundError,
  Secret,
  Template,
  TimeoutError,
  Volume,
  VolumePathNotFoundError,
} from 'e2b';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { SCOPES } from '@offshoot/contracts';
import { startStack, waitFor } from '@offshoot/testing';
import { runPython } from '../python';
import { attempt, ATTEMPTS, routesServed } from './strangers';

const HOUR = { timeoutMs: 3600_000 };
/** Answers with the head of each request. */
const MIRROR = `perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 9); $| = 1; print "up";
  while ($c = $s->accept) { print $c "HTTP/1.0 200 OK\\r\\n\\r\\n"; print $c $_ while ($_ = <$c>) =~ /\\S/; close $c }'`;
let stack, sandbox, context, built;

const sh = async (box, command, options = {}) => (await box.commands.run(command, options)).stdout;
const api = async (method, path, body?) => {
  const { E2B_API_URL, E2B_API_KEY } = stack.variables;
  const headers = { 'x-api-key': E2B_API_KEY };
  return (await fetch(E2B_API_URL + path, { method, headers, body: JSON.stringify(body) })).json();
};

async function visit(box, port, headers = {}) {
  const host = box.getHost(port);
  const sent = get({ host: '127.0.0.1', port: host.split(':')[1], headers: { host, ...headers } });
  const [response] = await once(sent, 'response');
  return { status: response.statusCode, text: await text(response) };
}

async function withMirror(options) {
  const box = await Sandbox.create({ ...HOUR, ...options });
  const server = await box.commands.run(MIRROR, { background: true, timeoutMs: 0 });
  await waitFor(() => server.stdout === 'up');
  await server.disconnect();
  return box;
}

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_SAMPLE_MS: '1000' } });
  for (const [name, value] of Object.entries(stack.variables)) vi.stubEnv(name, value as string);
  sandbox = await Sandbox.create({ ...HOUR, envs: { WHO: 'all' }, metadata: { 'a b': 'é&=%' } });
  context = join(stack.home, 'context');
  mkdirSync(join(context, 'site'), { recursive: true });
  writeFileSync(join(context, 'site/index.html'), 'hello');
});
afterAll(() => stack?.stop());

test('commands have their user, folder and variables, and each way of ending is told apart', async () => {
  const { commands, sandboxId } = sandbox;
  expect(
    await sh(sandbox, 'echo $USER $PWD $WHO $ONE $E2B_SANDBOX_ID', { envs: { ONE: 'é' } }),
  ).toBe(`user /home/user all é ${sandboxId}\n`);
  expect(await sh(sandbox, 'echo $USER $PWD', { user: 'root', cwd: '/etc' })).toBe('root /etc\n');
  const failed = await commands.run('echo out; echo err >&2; exit 3').catch((error) => error);
  expect(failed).toBeInstanceOf(CommandExitError);
  expect(failed.result).toMatchObject({ exitCode: 3, stdout: 'out\n', stderr: 'err\n' });
  await expect(commands.run('true', { user: 'nobody-here' })).rejects.toThrow(AuthenticationError);
  await expect(commands.run('true', { cwd: '/nowhere' })).rejects.toThrow(InvalidArgumentError);
  await expect(commands.run('sleep 600', { timeoutMs: 300 })).rejects.toThrow(TimeoutError);
  await waitFor(async () => (await commands.list()).length === 0);

  const waiting = await commands.run('sleep 600', { background: true, envs: { A: 'b' } });
  expect(await commands.list()).toMatchObject([
    { pid: waiting.pid, cmd: '/bin/bash', args: ['-l', '-c', 'sleep 600'], envs: { A: 'b' } },
  ]);
  expect(await commands.kill(waiting.pid)).toBe(true);
  await expect(waiting.wait()).rejects.toMatchObject({ result: { exitCode: -1 } });
  expect(await commands.kill(waiting.pid)).toBe(false);
});

test('input and output of several messages pass whole, and a terminal can be left and rejoined', async () => {
  const input = randomBytes(700_000).toString('hex');
  const echo = await sandbox.commands.run('cat', { background: true, stdin: true });
  await sandbox.commands.sendStdin(echo.pid, input);
  await sandbox.commands.closeStdin(echo.pid);
  expect((await echo.wait()).stdout === input).toBe(true);

  let shown = '';
  const onData = (bytes) => void (shown += Buffer.from(bytes));
  const { pty } = sandbox;
  const first = await pty.create({ cols: 80, rows: 24, onData });
  await pty.sendInput(first.pid, Buffer.from('echo $((6 * 7))x\n'));
  await waitFor(() => shown.includes('42x'));
  await first.disconnect();
  shown = '';
  const second = await pty.connect(first.pid, { onData });
  await pty.resize(first.pid, { cols: 99, rows: 11 });
  await pty.sendInput(first.pid, Buffer.from('stty size; exit\n'));
  await second.wait();
  expect(shown).toContain('11 99');
  expect(shown).not.toContain('42x');
});

test('files go in as forms, streams and gzip, with their metadata, and are watched', async () => {
  const { files } = sandbox;
  const odd = 'd/e "é" %20 \\.txt';
  expect([await files.makeDir('d'), await files.makeDir('d')]).toEqual([true, false]);
  const events = [];
  const watch = await files.watchDir('d', (event) => events.push(event), {
    recursive: true,
    includeEntry: true,
  });
  const batch = [
    { path: odd, data: 'odd' },
    { path: 'd/deep/empty', data: '' },
  ];
  expect(await files.writeFiles(batch, { metadata: { by: 'test' } })).toMatchObject(
    batch.map(({ path }) => ({ path: `/home/user/${path}`, metadata: { by: 'test' } })),
  );
  await waitFor(() => events.some(({ name, entry }) => name === 'deep/empty' && entry?.size === 0));
  await watch.stop();
  expect([await files.read(odd), await files.read('d/deep/empty')]).toEqual(['odd', '']);
  expect((await files.write(odd, 'again')).metadata).toBeUndefined();

  const bytes = randomBytes(1_200_000);
  await files.write('big', new Blob([bytes]).stream(), { gzip: true });
  expect(bytes.equals(await files.read('big', { format: 'bytes' }))).toBe(true);

  await stack.client.call('file.symlink', {
    id: sandbox.sandboxId,
    path: 'd/link',
    target: 'deep',
  });
  expect(await files.list('d', { depth: 2 })).toMatchObject([
    { name: 'deep', type: 'dir', permissions: 'drwxr-xr-x', owner: 'user' },
    { name: 'empty', type: 'file', mode: 0o644, metadata: { by: 'test' } },
    { path: `/home/user/${odd}`, size: 5 },
    { name: 'link', type: 'dir', symlinkTarget: '/home/user/d/deep' },
  ]);
  expect((await files.rename('d', 'x/y')).path).toBe('/home/user/x/y');
  await files.remove('x');
  await files.remove('x');
  await expect(files.read('x/y')).rejects.toThrow(FileNotFoundError);
  await expect(files.read('/etc')).rejects.toThrow(InvalidArgumentError);
  await expect(files.list('/etc/passwd')).rejects.toThrow(InvalidArgumentError);
});

test('a signed URL does one thing to one file until it expires, and a broken upload changes nothing', async () => {
  const form = new FormData();
  form.append('file', 'by a link');
  const upload = await sandbox.uploadUrl('linked', { useSignatureExpiration: 600 });
  expect((await fetch(upload, { method: 'POST', body: form })).status).toBe(200);
  const cutShort = await fetch(upload, {
    method: 'POST',
    headers: { 'content-type': 'multipart/form-data; boundary=b' },
    body: '--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nhalf of it',
  });
  expect(cutShort.status).toBe(400);

  const link = await sandbox.downloadUrl('linked');
  const whole = await fetch(link);
  expect(await whole.text()).toBe('by a link');
  expect(whole.headers.get('content-disposition')).toMatch(/^attachment/);
  const part = await fetch(link, { headers: { range: 'bytes=3-5' } });
  expect([part.status, await part.text()]).toEqual([206, 'a l']);

  const expired = await sandbox.downloadUrl('linked', { useSignatureExpiration: -5 });
  expect(await (await fetch(expired)).json()).toEqual({
    code: 401,
    message: 'signature is already expired',
  });
  for (const wrong of [upload, link.replace('linked', 'big'), `${link}&username=root`]) {
    expect((await fetch(wrong)).status).toBe(401);
  }
});

test('a sandbox is paused, listed, forked, kept as a snapshot and killed, and is one of our own', async () => {
  const box = await Sandbox.create({ ...HOUR, metadata: { run: 'life' } });
  const id = box.sandboxId;
  await box.files.write('note', 'first');
  const { endAt } = await box.getInfo();
  await box.connect({ timeoutMs: 1000 });
  expect((await box.getInfo()).endAt).toEqual(endAt);
  expect([await box.pause(), await box.pause(), await box.isRunning()]).toEqual([
    true,
    false,
    false,
  ]);
  expect(await stack.client.call('sandbox.get', { id })).toMatchObject({
    state: 'paused',
    labels: { run: 'life' },
  });
  await expect(box.files.remove('note')).rejects.toThrow(TimeoutError);
  await box.connect(HOUR);

  const forks = await box.fork({ count: 2, ...HOUR });
  expect(await sh(forks[1], 'echo $(<note) $E2B_SANDBOX_ID')).toBe(`first ${forks[1].sandboxId}\n`);
  const pages = Sandbox.list({ query: { metadata: { run: 'life' } }, limit: 2 });
  const ids = async (paginator) => (await paginator.nextItems()).map((each) => each.sandboxId);
  expect((await ids(pages)).sort()).toEqual(forks.map((each) => each.sandboxId).sort());
  expect([await ids(pages), pages.hasNext]).toEqual([[id], false]);
  expect(await ids(Sandbox.list({ query: { metadata: { 'a b': 'é&=%' } } }))).toEqual([
    sandbox.sandboxId,
  ]);

  await box.createSnapshot({ name: 'kept' });
  await box.files.write('note', 'second');
  const { snapshotId } = await box.createSnapshot({ name: 'kept' });
  expect(await box.listSnapshots().nextItems()).toMatchObject([{ snapshotId: 'kept:default' }]);
  const copy = await Sandbox.create(snapshotId);
  expect(await copy.files.read('note')).toBe('second');
  expect([
    await Sandbox.deleteSnapshot(snapshotId),
    await Sandbox.deleteSnapshot(snapshotId),
  ]).toEqual([true, false]);

  const waiting = await box.commands.run('sleep 600', { background: true });
  await Promise.all([box, copy, ...forks].map((each) => each.kill()));
  await expect(waiting.wait()).rejects.toThrow(/sandbox was killed/);
  expect(await box.kill()).toBe(false);
  await expect(Sandbox.connect(id)).rejects.toThrow(SandboxNotFoundError);
  const [metric] = await waitFor(
    async () => (await sandbox.getMetrics()).length > 0 && sandbox.getMetrics(),
  );
  expect(metric).toMatchObject({ cpuCount: 1, memTotal: 512 * 2 ** 20 });
  expect(metric.memUsed).toBeGreaterThan(0);
});

test('ports are public unless asked not to be, and traffic ends an automatic pause', async () => {
  const network = { allowPublicTraffic: false, maskRequestHost: 'app.test:${PORT}' };
  const [open, closed] = await Promise.all([
    withMirror({ lifecycle: { onTimeout: 'pause', autoResume: true } }),
    withMirror({ network, lifecycle: { onTimeout: { action: 'pause', keepMemory: false } } }),
  ]);
  const withToken = { 'e2b-traffic-access-token': closed.trafficAccessToken };
  expect((await visit(closed, 8000)).status).toBe(403);
  const seen = (await visit(closed, 8000, withToken)).text;
  expect(seen).toContain('Host: app.test:8000');
  expect(seen).not.toContain(closed.trafficAccessToken);
  expect(JSON.parse((await visit(closed, 8001, withToken)).text)).toMatchObject({
    code: 502,
    port: 8001,
  });
  for (const path of ['/healthz', '/metrics', '/v2/sandboxes']) {
    const headers = { 'e2b-sandbox-id': open.sandboxId, 'e2b-sandbox-port': '8000' };
    const routed = await fetch(stack.variables.E2B_SANDBOX_URL + path, { headers });
    expect(await routed.text()).toContain(`GET ${path} HTTP`);
  }
  expect((await visit(open, 49_999)).status).toBe(403);
  expect((await closed.getInfo()).network).toMatchObject(network);

  const isPaused = async (box) => (await box.getInfo()).state === 'paused';
  for (const box of [open, closed]) await box.setTimeout(1);
  await waitFor(async () => (await isPaused(open)) && isPaused(closed));
  expect((await stack.client.call('sandbox.get', { id: closed.sandboxId })).diskOnly).toBe(true);
  expect((await visit(closed, 8000, withToken)).status).toBe(502);
  expect((await visit(open, 8000)).status).toBe(200);
  await open.pause();
  expect(await sh(open, 'echo awake')).toBe('awake\n');

  await Promise.all([open.kill(), closed.kill()]);
  expect(JSON.parse((await visit(open, 8000)).text)).toEqual({
    code: 502,
    message: 'The sandbox was not found',
    sandboxId: open.sandboxId,
  });
});

test("a volume's files are reached with no sandbox, and through the one that has it", async () => {
  const volume = await Volume.create('their-volume');
  await volume.writeFile('/../a/note', 'outside', { force: true, mode: 0o640 });
  await expect(volume.readFile('/a/none')).rejects.toThrow(VolumePathNotFoundError);
  const box = await Sandbox.create({ volumeMounts: { '/data': volume } });
  expect(await sh(box, 'cat /data/a/note; echo inside >/data/b')).toBe('outside');
  await expect(volume.writeFile('/b', 'again', { force: false })).rejects.toThrow(/already exists/);
  await expect(volume.makeDir('/c/d')).rejects.toThrow(VolumePathNotFoundError);
  expect(await volume.updateMetadata('/b', { uid: 7 })).toMatchObject({
    path: '/b',
    uid: 7,
    size: 7,
  });
  expect(await volume.list('/', { depth: 2 })).toMatchObject([
    { path: '/a', type: 'directory' },
    { path: '/a/note', mode: 0o640 },
    { path: '/b' },
  ]);
  await volume.remove('/a');
  expect(await volume.exists('/a')).toBe(false);
  await box.kill();
  expect(await volume.readFile('/b')).toBe('inside\n');
  await waitFor(async () => (await stack.client.call('sandbox.list', {})).sandboxes.length === 1);
});

test('secrets have versions and metadata, and no answer has a value', async () => {
  await Secret.create('Their-Secret', 'first value', { metadata: { team: 'a' } });
  await expect(Secret.create('their-secret', 'other value')).rejects.toThrow(/already/);
  const updated = await Secret.update('their-secret', 'second value');
  expect(updated).toMatchObject({ name: 'their-secret', version: 2, metadata: { team: 'a' } });
  expect(await Secret.getInfo(updated.secretId)).toEqual(updated);
  expect(JSON.stringify(await api('GET', '/secrets'))).not.toContain(' value');
});

test('a template is built, logged, tagged and started, and a failure names its step', async () => {
  const logs = [];
  const recipe = Template({ fileContextPath: context })
    .copy('site/*', 'site')
    .setEnvs({ SITE: '/home/user/site' })
    .runCmd('echo built by $USER | tee $SITE/by');
  built = await Template.build(
    recipe.setStartCmd('touch /tmp/started; sleep 9999', 'test -e /tmp/started'),
    'web:v1',
    {
      memoryMB: 256,
      onBuildLogs: ({ message }) => logs.push(message),
    },
  );
  expect(logs.filter((line) => line === 'built by user')).toHaveLength(1);
  await Template.assignTags('web:v1', ['default', 'old']);
  await Template.removeTags('web', 'old');
  expect((await Template.getTags('web')).map(({ tag }) => tag)).toEqual(['default', 'v1']);
  expect([await Template.exists('web'), await Template.exists('none')]).toEqual([true, false]);
  const box = await Sandbox.create(built.templateId);
  expect(await sh(box, 'cat $SITE/*; ls /tmp/started')).toBe('built by user\nhello/tmp/started\n');
  expect((await box.getInfo()).memoryMB).toBe(256);
  await box.kill();

  const wrong = Template({ fileContextPath: context }).setEnvs({ A: 'b' }).runCmd('exit 9');
  await expect(Template.build(wrong, 'wrong')).rejects.toThrow(/step 2\b.*9/s);
});

test('the Python SDK does the same, sync and async', async () => {
  expect(JSON.parse(await runPython(stack, join(import.meta.dirname, 'tour.py'), context))).toEqual(
    {
      sync: {
        run: 'sync user é\n',
        exit: [true, 3, 'no\n'],
        watch: ['é', 'create'],
        files: [[0, 255], 4],
        missing: true,
        signed: 'text',
        pty: true,
        listed: [[true, 'paused']],
        info: ['running', 512],
        volume: ['/note'],
        secret: '${e2b.secrets.python}',
        tags: ['default', 'stable'],
        inherited: [true, 256],
      },
      async: {
        watch: 'note',
        forked: ['parent\n', 'child\n'],
        file: 'before the fork',
        killed: [true, false, false],
      },
    },
  );
});

test.each([
  [{ iam: { tokens: {} } }, /iam: is not supported/],
  [{ network: { egressProxy: { address: 'a:1' } } }, /network.egressProxy: is not supported/],
  [{ allowInternetAccess: false }, /unknown field "allowInternetAccess"/],
  [{ network: { denyOut: ['example.test'] } }, /denyOut: "example.test"/],
  [
    {
      network: {
        rules: { 'a.test': [{ transform: { headers: { A: '${e2b.identity.tokens.a}' } } }] },
      },
    },
    /identity/,
  ],
  [
    { network: { rules: { 'a.test': [{ transform: { headers: { Host: 'b' } } }] } } },
    /headers.0.name/,
  ],
])('%j is refused by name', async (fields, reason) => {
  expect((await api('POST', '/v2/sandboxes', { templateID: 'base', ...fields })).message).toMatch(
    reason,
  );
});

test('a route that we lack is refused by name', async () => {
  expect(await api('GET', '/teams')).toEqual({
    code: 501,
    message: expect.stringContaining('GET /teams'),
  });
});

test("no route gives anything of another project's, and a token ends with its key", async () => {
  await stack.client.call('project.create', { name: 'beta' });
  const scopes = SCOPES.filter((scope) => scope !== 'operator');
  const stranger = await stack.client.call('key.create', { project: 'beta', scopes });
  const { E2B_API_URL: url } = stack.variables;
  const theirs = {
    sandbox: sandbox.sandboxId,
    template: 'web',
    build: built.buildId,
    volume: 'their-volume',
    secret: 'their-secret',
  };
  expect(Object.keys(ATTEMPTS).sort()).toEqual(routesServed().sort());
  for (const [route, [expected]] of Object.entries(ATTEMPTS)) {
    // A name with a tag that a project lacks is sought in a registry, and none answers here.
    const { status, text } = await attempt(url, stranger.secret, route, theirs);
    expect(status === 503 ? 404 : status, `${route}: ${text}`).toBe(expected);
    if (status < 300) for (const name of Object.values(theirs)) expect(text).not.toContain(name);
  }

  const own = await Sandbox.create({ apiKey: stranger.secret });
  const borrowed = { 'e2b-sandbox-id': sandbox.sandboxId, 'x-access-token': own.envdAccessToken };
  for (const [port, status] of [
    ['49983', 401],
    ['49999', 403],
  ]) {
    const headers = {
      ...borrowed,
      'e2b-sandbox-port': port,
      'e2b-traffic-access-token': own.trafficAccessToken,
    };
    expect((await fetch(`${url}/process.Process/List`, { method: 'POST', headers })).status).toBe(
      status,
    );
  }
  const link = await own.downloadUrl('/etc/hostname');
  const waiting = await own.commands.run('sleep 600', { background: true, timeoutMs: 0 });
  await stack.client.call('key.revoke', { id: stranger.id });
  await expect(waiting.wait()).rejects.toThrow();
  await expect(own.commands.run('true')).rejects.toThrow(AuthenticationError);
  expect((await fetch(link)).status).toBe(401);
});
