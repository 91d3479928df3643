// Pulls, prepares, jobs and uploads, through the CLI and through both doors with no SDK.
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer, request as httpRequest } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { checkoutRoot } from '@offshoot/assets';
import { uploadSourceOf } from '@offshoot/sdk';
import {
  blobsOf,
  busybox,
  digestOf,
  dockerArchive,
  makeImage,
  makeLayer,
  REGISTRY_LOGIN,
  startRegistry,
  writeLayout,
} from '@offshoot/test-images';
import { startStack, waitFor } from '@offshoot/testing';
import { connect, headers } from 'nats';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';

const dir = fs.mkdtempSync(join(tmpdir(), 'offshoot-templates-'));
const shell = makeLayer(busybox());
const imageOf = (mark, more = {}) =>
  makeImage({ layers: [shell, [{ path: 'mark', data: mark }]], ...more });
let stack, registry, front, nats;

/** Stands before the registry, and leaves requests for a repository in `stalled` unanswered. */
async function startFront(target) {
  const [stalled, paths] = [new Set(), []];
  const server = createServer((request, response) => {
    const { url, method, headers } = request;
    paths.push(url);
    if (stalled.has(url.split('/')[2])) return;
    const pass = (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers));
    httpRequest(`http://${target}${url}`, { method, headers }, pass)
      .on('error', () => response.destroy())
      .end();
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const asked = (repository) =>
    paths.filter((path) => path.startsWith(`/v2/${repository}/`)).length;
  return { host: `127.0.0.1:${server.address().port}`, server, stalled, asked };
}

async function pushed(name, image = imageOf(name)) {
  await registry.push(`${name}:1`, image);
  return `${front.host}/${name}:1`;
}

/** Only the CLI has the login, so that whatever works has been sent by it. */
function start(words, input = '') {
  const child = spawn(join(checkoutRoot(), 'bin/offshoot.js'), words, {
    cwd: dir,
    env: { ...stack.env, DOCKER_CONFIG: dir },
  });
  child.stdin.on('error', () => undefined).end(input);
  const ends = [once(child, 'close'), text(child.stdout), text(child.stderr)];
  return {
    child,
    done: Promise.all(ends).then(([[code], stdout, stderr]) => ({ code, stdout, stderr })),
  };
}
const cli = (...words) => start(words).done;
async function out(...words) {
  const { code, stdout, stderr } = await cli(...words);
  expect(code, stderr).toBe(0);
  return stdout.trim();
}
const failure = (pattern) => ({ code: 1, stdout: '', stderr: expect.stringMatching(pattern) });
const call = (name, request) => stack.client.call(name, request);
const uploadFiles = () =>
  ['copies', 'arriving'].flatMap((name) =>
    fs.readdirSync(join(stack.home, 'image-cache/uploads', name)),
  );

const authorization = () => `Bearer ${stack.variables.OFFSHOOT_API_KEY}`;
async function overNats(name, body, key?) {
  const sent = headers();
  sent.set('Authorization', authorization());
  if (key) sent.set('Idempotency-Key', key);
  return (
    await nats.request(`offshoot.v1.${name}`, JSON.stringify(body), {
      headers: sent,
      timeout: 600_000,
    })
  ).json();
}
async function send(method, path, body, more = {}) {
  const options = { method, body, headers: { authorization: authorization(), ...more } };
  return (await fetch(`${stack.variables.OFFSHOOT_URL}/v1/${path}`, options)).json();
}
const overHttp = (name, body, key?) =>
  send('POST', name.replace('.', '/'), JSON.stringify(body), key && { 'idempotency-key': key });
const put = (data, digest = digestOf(data), more = {}) =>
  send('PUT', `upload/content?digest=${digest}`, data, more);
async function putInPieces(data, digest = digestOf(data)) {
  let reply;
  for (let offset = 0; offset < data.length; offset += 400_000) {
    const piece = data.toString('base64', offset, offset + 400_000);
    reply = await overNats('upload.write', { digest, sizeBytes: data.length, offset, data: piece });
  }
  return reply;
}

beforeAll(async () => {
  registry = await startRegistry({ auth: true });
  front = await startFront(registry.host);
  fs.writeFileSync(
    join(dir, 'config.json'),
    JSON.stringify({ auths: { [front.host]: REGISTRY_LOGIN } }),
  );
  stack = await startStack({
    env: { DOCKER_CONFIG: join(dir, 'none'), OFFSHOOT_UPLOADS_MIB: '32' },
  });
  const { OFFSHOOT_NATS_URL: servers, OFFSHOOT_NATS_USER: user, ...rest } = stack.variables;
  nats = await connect({
    servers,
    user,
    pass: rest.OFFSHOOT_NATS_PASSWORD,
    inboxPrefix: rest.OFFSHOOT_NATS_INBOX,
  });
});
afterAll(async () => {
  await nats?.close();
  await stack?.stop();
  front?.server.close().closeAllConnections();
  await registry?.stop();
  fs.rmSync(dir, { recursive: true, force: true });
});

describe('the CLI', () => {
  it('pulls a layout with a start command, whose sandboxes begin with it running', async () => {
    const source = writeLayout(join(dir, 'my layout'), { v1: imageOf('layout') });
    const commands = [
      '--start',
      'echo starting; touch /up; exec sleep 9999',
      '--ready',
      'test -e /up',
    ];
    const pull = await cli(
      'template',
      'pull',
      source,
      '--name',
      'app',
      '--memory',
      '256',
      ...commands,
    );
    expect(pull).toMatchObject({ code: 0, stdout: expect.stringMatching(/^\w+\n$/) });
    expect(pull.stderr).toMatch(/^upload .*my layout: done.*^ {2}\| starting$.*^boot: done/ms);
    expect(JSON.parse(await out('template', 'inspect', 'app', '--json'))).toMatchObject({
      id: pull.stdout.trim(),
      memoryMib: 256,
    });
    expect(await out('run', 'app', '--', 'sh', '-c', 'cat /mark; pidof sleep')).toMatch(
      /^layout\d+$/,
    );
  });

  it('pulls an archive, and tags, lists and removes its names', async () => {
    fs.writeFileSync(join(dir, 'saved.tar'), dockerArchive({ 'saved:1': imageOf('saved') }));
    const id = await out('template', 'pull', 'docker-archive:saved.tar', '--name', 'saved:v1');
    expect(await out('template', 'tag', 'saved:v1', 'saved:v2')).toBe(id);
    await out('template', 'rm', 'saved:v1');
    const listed = await out('template', 'ls');
    expect(listed).toMatch(new RegExp(`^saved:v2 +image +${id} `, 'm'));
    expect(listed).not.toContain('saved:v1');
    expect(await cli('create', 'saved:v9')).toEqual(failure(/only saved:v2/));
    expect(await cli('template', 'pull', await pushed('taken'), '--name', 'base')).toEqual(
      failure(/already_exists/),
    );
  });

  it('runs a private reference at the sizes asked for, and then needs its registry no more', async () => {
    const [reference, sizes] = [await pushed('private'), ['--memory', '256', '--disk', '512']];
    const first = await cli('run', reference, ...sizes, '--', 'sh', '-c', 'cat /mark; df -m /');
    expect(first).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/^private.*\n\S+ +[45]\d\d /),
    });
    expect(first.stderr).toMatch(/: done/);
    const asked = front.asked('private');
    expect(await cli('create', reference, ...sizes)).toMatchObject({ code: 0, stderr: '' });
    // A prepare that finds the boot snapshot still on its way to the store waits for it.
    await call('template.prepare', {
      images: [reference],
      memoryMib: 256,
      diskMib: 512,
      waitMs: 600_000,
    });
    const again = await start(['template', 'prepare', '-', ...sizes], reference).done;
    expect(again.stderr).toContain(`ready   ${reference}: there already`);
    expect(front.asked('private')).toBe(asked);
  });

  it('cancels a pull at Ctrl-C', async () => {
    front.stalled.add('endless');
    const { child, done } = start(['template', 'pull', `${front.host}/endless:1`]);
    await waitFor(() => front.asked('endless') > 0);
    child.kill('SIGINT');
    expect(await done).toMatchObject({ code: 130, stdout: '' });
    const { jobs } = await call('job.list', { limit: 1 });
    expect(jobs).toMatchObject([{ state: 'cancelled', description: `${front.host}/endless:1` }]);
    expect(await cli('job', 'logs', '-f', jobs[0].id)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/cancelled/),
    });
  });

  it('takes a prepare past bad entries and a crash, and does no image twice', async () => {
    const [one, slow, last] = [await pushed('one'), await pushed('slow'), await pushed('last')];
    const arm = await pushed('arm', imageOf('arm', { architecture: 'arm64' }));
    const local = writeLayout(join(dir, 'listed'), { v1: imageOf('listed') });
    const lines = [
      '# a list',
      one,
      '',
      `${front.host}/absent:1`,
      arm,
      'no good',
      one,
      slow,
      local,
      `${last} # too`,
    ];
    fs.writeFileSync(join(dir, 'list.txt'), Buffer.from(`\uFEFF${lines.join('\r\n')}`, 'utf16le'));
    const prepare = ['template', 'prepare', 'list.txt', '--no-boot', '--concurrency', '1'];

    front.stalled.add('slow');
    const { child, done } = start(prepare);
    const { id } = await waitFor(async () => {
      const [job] = (await call('job.list', { state: 'running' })).jobs;
      return front.asked('slow') > 0 && job?.images?.failed === 2 && job;
    });
    child.kill('SIGINT');
    expect((await done).stderr).toContain(`offshoot job logs -f ${id}`);
    const asked = ['one', 'absent', 'arm'].map(front.asked);
    const record = fs
      .readdirSync(join(stack.home, 'redis'), { recursive: true, encoding: 'utf8' })
      .filter((name) => name.endsWith('.aof'))
      .map((name) => fs.readFileSync(join(stack.home, 'redis', name), 'latin1'))
      .join('');
    expect(record).toContain(id);
    expect(record).not.toContain(REGISTRY_LOGIN.password);

    front.stalled.delete('slow');
    await stack.restart('image-cache');
    const followed = await cli('job', 'logs', '--follow', id);
    expect(followed).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/2 of 6 images failed/),
    });
    expect(followed.stdout.match(/^ready /gm)).toHaveLength(4);
    expect(['one', 'absent', 'arm'].map(front.asked)).toEqual(asked);

    const finished = ['one', 'slow', 'last'].map(front.asked);
    const again = await cli(...prepare, '--json');
    expect(again.code).toBe(1);
    expect(
      JSON.parse(again.stdout).map(({ image, imported, error }) => [
        image,
        error?.code ?? imported,
      ]),
    ).toEqual([
      [one, false],
      [`${front.host}/absent:1`, 'not_found'],
      [arm, 'invalid_image'],
      ['no good', 'invalid_request'],
      [slow, false],
      [local, false],
      [last, false],
    ]);
    expect(['one', 'slow', 'last'].map(front.asked)).toEqual(finished);
  });
});

describe.each([
  ['nats', overNats, putInPieces],
  ['http', overHttp, put],
])('over %s', (door, ask, upload) => {
  it('uploads what is missing of an image, pulls it once for each key, and reads the job', async () => {
    const image = imageOf(randomBytes(500_000).toString('hex'));
    const blobs = blobsOf(image);
    const { missing } = (
      await ask('upload.missing', { digests: blobs.map(({ digest }) => digest) })
    ).result;
    expect(missing).toContain(image.manifest.digest);
    for (const { data, digest } of blobs.filter(({ digest }) => missing.includes(digest))) {
      expect(await upload(data)).toMatchObject({ result: { digest, complete: true } });
    }
    const request = { upload: image.manifest.digest, name: door };
    const { id } = (await ask('template.pull', request, door)).result;
    expect((await ask('template.pull', request, door)).result.id).toBe(id);
    let page = { next: 0 };
    const log = [];
    while (!page.eof) {
      page = (await ask('job.read', { id, offset: page.next, waitMs: 60_000 })).result;
      log.push(...page.log);
    }
    expect(page).toMatchObject({
      job: { state: 'succeeded' },
      tasks: [{ state: 'cached' }, { state: 'done' }],
    });
    expect(log).toContainEqual({
      source: 'platform',
      text: expect.stringContaining(image.manifest.digest),
    });
    expect((await ask('template.get', { name: door })).result).toEqual(page.job.template);
  });

  it('keeps nothing of a wrong digest or of an upload that is no image', async () => {
    const [before, junk] = [uploadFiles(), randomBytes(600_000)];
    expect((await upload(junk, digestOf(Buffer.from(door)))).error.message).toMatch(
      /have the digest/,
    );
    const client = await stack.connect(door);
    await client.uploadMissing([await uploadSourceOf(junk)]);
    await client.close();
    expect(uploadFiles()).toHaveLength(before.length + 1);
    const { result } = await ask('template.pull', { upload: digestOf(junk), waitMs: 600_000 });
    expect(result).toMatchObject({ state: 'failed', error: { code: 'invalid_image' } });
    expect(uploadFiles()).toEqual(before);
  });

  it('cancels a job', async () => {
    front.stalled.add(door);
    const { id } = (await ask('template.prepare', { images: [`${front.host}/${door}:1`] })).result;
    await waitFor(() => front.asked(door) > 0);
    expect((await ask('job.cancel', { id })).result.state).toBe('cancelled');
  });
});

it('refuses a streamed upload with no key or over the limit, and drops one that is cut off', async () => {
  const [before, large] = [uploadFiles(), Buffer.alloc(33 * 2 ** 20)];
  const digest = digestOf(large);
  expect((await put(Buffer.from('a'), digest, { authorization: '' })).error.code).toBe(
    'unauthenticated',
  );
  expect((await put(large)).error.code).toBe('too_large');

  const url = `${stack.variables.OFFSHOOT_URL}/v1/upload/content?digest=${digest}`;
  const request = httpRequest(url, { method: 'PUT', headers: { authorization: authorization() } });
  request.on('error', () => undefined).write(large.subarray(0, 2 ** 21));
  await waitFor(() => uploadFiles().length > before.length);
  request.destroy();
  await waitFor(() => expect(uploadFiles()).toEqual(before));
});
