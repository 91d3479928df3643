// Builds templates on a real stack. Each boot takes seconds, so each build checks many things.
import { execFile } from 'node:child_process';
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { checkoutRoot } from '@offshoot/assets';
import { uploadSourceOf } from '@offshoot/sdk';
import { tarOf } from '@offshoot/test-images';
import { startStack, waitFor } from '@offshoot/testing';
import { afterAll, beforeAll, expect, test } from 'vitest';

const dir = fs.mkdtempSync(join(tmpdir(), 'offshoot-build-'));
const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');
const LARGE = randomBytes(1_500_000);
const served = createServer((_request, response) => response.end('fetched'));
let stack;
let dockerfile;

function write(files) {
  for (const [name, content] of Object.entries<any>(files)) {
    fs.mkdirSync(dirname(join(dir, name)), { recursive: true });
    fs.writeFileSync(join(dir, name), content);
  }
}

function cliBuild(...words): Promise<{ code; id; log }> {
  const argv = [join(checkoutRoot(), 'bin/offshoot.js'), 'template', 'build', dir, ...words];
  return new Promise((resolve) =>
    execFile(process.execPath, argv, { env: stack.env }, (error, stdout, log) =>
      resolve({ code: error?.code ?? 0, id: stdout.trim(), log }),
    ),
  );
}

async function apiBuild(request, onOutput?) {
  const { id } = await stack.client.call('template.build', request);
  let log = '';
  for await (const event of stack.client.followJob({ id })) {
    if (event.type === 'log') log += `${event.line}\n`;
    if (event.type === 'output') await onOutput?.(event.text, id);
    if (event.type === 'end') return { ...event.job, log };
  }
}

const boots = (log) => log.match(/booting a guest/g)?.length ?? 0;
const READY = ['--ready', 'test -e /tmp/listening', '--ready-timeout', '3600'];
const WEB = ['--name', 'web', '--tag', 'v1', '--build-arg', 'WHO=world', ...READY];

beforeAll(async () => {
  await once(served.listen(0, '127.0.0.1'), 'listening');
  const url = `http://127.0.0.1:${(served.address() as AddressInfo).port}/note.txt`;
  dockerfile = `# syntax=docker/dockerfile:1
ARG BASE=base
FROM scratch AS assets
COPY --chown=7:8 --chmod=u+x data/ /data/
ADD bundle.tgz /data/unpacked

FROM localhost:1/never/pulled AS unused
RUN false

FROM $BASE AS tools
ARG WHO=nobody
RUN <<EOF
echo "hello $WHO from $(id -un) in $PWD" | tee /greeting
sleep 1000 &
echo $! > /left-running
EOF
run <<-'SCRIPT'
\t#!/bin/bash
\t[[ ! -d /proc/$(</left-running) ]] && echo "$((6 * 7))" > /answer
\tSCRIPT

FROM tools
ENV PORT=8123 \\
    PATH=/app/bin:$PATH
USER user
WORKDIR /app
COPY --from=assets /data/*.bin /data/unpacked ./
ADD --checksum=sha256:${sha256('fetched')} --chmod=644 ${url} /note
COPY --chown=user <<EOF server.py
import socket
server = socket.create_server(('127.0.0.1', $PORT))
open('/tmp/listening', 'w')
while True:
    with server.accept()[0] as client: client.send(open('page.txt', 'rb').read())
EOF
COPY . .
LABEL team=rl
EXPOSE $PORT
CMD ["python3", "-S", "server.py"]
`;
  write({
    Dockerfile: `\uFEFF${dockerfile.replaceAll('\n', '\r\n')}`,
    '.dockerignore': '**/*.log\n!keep.log\nDockerfile\n.*',
    'page.txt': 'first page',
    'keep.log': '',
    'data/secret.log': '',
    'data/large.bin': LARGE,
    'bundle.tgz': gzipSync(tarOf([{ path: 'bin/tool', data: 'echo tool', mode: 0o755 }])),
  });
  for (const [name, mode] of [
    ['data', 0o755],
    ['data/large.bin', 0o644],
    ['page.txt', 0o644],
  ] as const) {
    fs.chmodSync(join(dir, name), mode);
  }
  stack = await startStack();
});

afterAll(async () => {
  served.close();
  await stack?.stop();
  fs.rmSync(dir, { recursive: true });
});

let firstId;

test('a multi-stage Dockerfile makes a template whose server is warm', async () => {
  const { code, id, log } = await cliBuild(...WEB, '--build-arg', 'TYPO=1');
  expect(code, log).toBe(0);
  expect(log).toContain('hello world from root in /\n');
  expect(log).toMatch(/no ARG declares .*TYPO/);
  expect(boots(log)).toBe(2);
  firstId = id;
  expect(await stack.client.call('template.get', { name: 'web:v1' })).toMatchObject({
    id,
    labels: { team: 'rl' },
    ports: ['8123/tcp'],
  });

  const sandbox = await stack.create({ template: 'web' });
  const report = await stack.sh(
    sandbox,
    `cat </dev/tcp/127.0.0.1/$PORT; echo
    echo "$USER $PWD [$WHO]" $(tool) $(cat /answer /note /greeting)
    stat -c '%n %u:%g %a' . large.bin server.py; sha256sum large.bin
    echo * data/*`,
  );
  expect(report.split('\n')).toEqual([
    'first page',
    'user /app [] tool 42 fetchedhello world from root in /',
    '. 1000:1000 755',
    'large.bin 7:8 744',
    'server.py 1000:1000 644',
    `${sha256(LARGE)}  large.bin`,
    'bin bundle.tgz data keep.log large.bin page.txt server.py data/large.bin',
  ]);

  await stack.client.call('sandbox.snapshot', { id: sandbox, name: 'saved' });
  expect((await apiBuild({ name: 'never', from: 'saved' })).error).toMatchObject({
    code: 'invalid_request',
    message: expect.stringMatching(/"saved" is a snapshot of a sandbox/),
  });
});

test('the same files with other times give the same template, with no boot', async () => {
  fs.utimesSync(join(dir, 'page.txt'), 1000, 1000);
  const { id, log } = await cliBuild(...WEB);
  expect(id, log).toBe(firstId);
  expect(boots(log)).toBe(0);
});

test('a changed file reruns the steps from its COPY on, and a failure names its line', async () => {
  const failing = `${dockerfile}RUN cat page.txt; exit 3\n`;
  write({ 'page.txt': 'second page', Dockerfile: failing });
  const { code, log } = await cliBuild(...WEB);
  expect(code).not.toBe(0);
  expect(boots(log)).toBe(1);
  expect(log.match(/^\[\d+\/\d+\] cached/gm), log).toHaveLength(8);
  const line = failing.split('\n').length - 1;
  expect(log).toContain(`line ${line}: the command exited with code 3`);
  expect(log).toMatch(/ended with.*second page/s);
  expect((await stack.client.call('template.get', { name: 'web' })).id).toBe(firstId);
});

test('an unsupported instruction is refused with its line, and starts no job', async () => {
  const request = { name: 'never', dockerfile: 'FROM base\nRUN true\n\nVOLUME /data' };
  await expect(stack.client.call('template.build', request)).rejects.toMatchObject({
    code: 'invalid_request',
    message: expect.stringMatching(/^line 4: VOLUME is not supported/),
  });
});

test('twin builds from a list of steps share one guest, of the sizes asked for', async () => {
  const files = [{ path: 'a.txt', data: 'copied' }, { path: 'b.txt' }];
  const context = await uploadSourceOf(tarOf([...files, { path: '.dockerignore', data: 'b*' }]));
  await stack.client.uploadMissing([context]);
  const copy = { sources: ['*.txt'], destination: 'in/', context: context.digest };
  const measure = `grep MemTotal /proc/meminfo | tr -dc 0-9; echo; stat -f -c %b /`;
  const sizes = { memoryMib: 256, diskMib: 9216 };
  const request = {
    from: 'web:v1',
    start: 'touch /tmp/started',
    ready: 'test -e /tmp/started',
    ...sizes,
    steps: [
      { type: 'env', env: { TEXT: '$literal "text"' } },
      { type: 'copy', ...copy, mode: 0o600, owner: 'user' },
      { type: 'run', command: `(${measure}) > /sizes`, user: 'root' },
    ],
  };
  const twins = await Promise.all(['one', 'two'].map((name) => apiBuild({ name, ...request })));
  expect(twins.map(({ error }) => error)).toEqual([null, null]);
  expect(boots(twins[0].log + twins[1].log)).toBe(1);
  expect(twins[0].template).toMatchObject({ id: twins[1].template.id, ...sizes });

  const script = `echo "$TEXT" $(cat in/*) $(stat -c '%n %U %a' in/*) /tmp/start*; cat /sizes`;
  const report = await stack.sh(await stack.create({ template: 'two' }), script);
  const [line, memoryKib, blocks] = report.split('\n');
  expect(line).toBe('$literal "text" copied in/a.txt user 600 /tmp/started');
  expect(Number(memoryKib)).toBeLessThan(256 * 1024);
  expect(Number(blocks) * 4096).toBeGreaterThan(8192 * 2 ** 20);
});

test("a step's output streams while it runs, and a cancelled build leaves no guest", async () => {
  await stack.deleteAll();
  // Each guest has a writable layer on its node.
  const layers = () => fs.readdirSync(join(stack.home, 'nodes/node-1/layers'));
  const before = layers();
  let during;
  const steps = [{ type: 'run', command: ['sh', '-c', 'echo under way; sleep 100000'] }];
  const job = await apiBuild({ name: 'never', from: 'base', steps }, async (text, id) => {
    during = { text, added: layers().filter((name) => !before.includes(name)) };
    await stack.client.call('job.cancel', { id });
  });
  expect(job.state).toBe('cancelled');
  expect(during).toMatchObject({ text: 'under way\n', added: expect.toSatisfy((a) => a.length) });
  await waitFor(() => expect(layers().filter((name) => during.added.includes(name))).toEqual([]));
});
