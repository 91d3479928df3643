import { createHash, randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { buffer, text } from 'node:stream/consumers';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { startStack, waitFor, type Stack } from '@offshoot/testing';

// Work inside a sandbox, through the public API. The agent's own suite has the finer cases.
const MIB = 2 ** 20;
let stack: Stack;
let id: string;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const md5 = (bytes: Buffer) => createHash('md5').update(bytes).digest('hex');

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_POOL_SIZE: '2' } });
  id = await stack.create();
});
afterAll(() => stack?.stop());

test('base is Debian 12 with Python 3.11, and what E2B programs expect', async () => {
  const facts = await stack.sh(
    id,
    `set -e; . /etc/os-release; echo $ID $VERSION_ID $(id -un) $(id -gn) $HOME $(sudo -n id -u 2>&1)
    python -c 'import os, sys; open("x", "w"); os.setxattr("x", "user.a", b"b"); print(sys.version[:4], os.getxattr("x", "user.a"))'
    tput -T xterm-256color colors; ls /usr/lib/git-core/git-daemon; command -v python3 curl git`,
  );
  expect(facts.split('\n')).toEqual([
    'debian 12 user user /home/user 0',
    "3.11 b'b'",
    '256',
    ...['/usr/lib/git-core/git-daemon', '/usr/bin/python3', '/usr/bin/curl', '/usr/bin/git'],
  ]);
});

test('a sandbox has the size that was asked for', async () => {
  const large = await stack.create({ vcpus: 2, memoryMib: 1024 });
  await call('sandbox.pause', { id: large });
  await call('sandbox.resume', { id: large });
  const [cpus, memoryKib] = (
    await stack.sh(large, "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo")
  ).split('\n');
  expect([cpus, Math.round(Number(memoryKib) / 2 ** 19)]).toEqual(['2', 2]);
  await call('sandbox.delete', { id: large });
});

describe('a command', () => {
  test('gets its user, folder, environment and input', async () => {
    const stdin = Buffer.from([0, 255, 10]).toString('base64');
    const options = {
      user: 'root',
      cwd: '/etc',
      env: { A: "it's" },
      stdin,
      stdinEncoding: 'base64',
    } as const;
    expect(await stack.sh(id, 'echo $USER $PWD $A $(od -An -tx1)', options)).toBe(
      "root /etc it's 00 ff 0a",
    );
    expect(await stack.sh(id, 'stty size', { pty: { cols: 90, rows: 20 } })).toBe('20 90');
    await expect(stack.exec(id, 'true', { user: 'nobody-here' })).rejects.toMatchObject({
      code: 'invalid_request',
    });
    expect(await call('sandbox.exec', { id, argv: ['no-such-program'] })).toMatchObject({
      outcome: 'exited',
      exitCode: 127,
    });
  });

  test('ends with the outcome that is true of it', async () => {
    expect(await stack.exec(id, 'kill -TERM $$')).toMatchObject({
      outcome: 'signalled',
      exitCode: null,
      signal: 'SIGTERM',
    });
    const late = await stack.exec(id, 'echo partial; sleep 1001 & sleep 1001', { timeoutMs: 4000 });
    expect(late).toMatchObject({ outcome: 'timeout', exitCode: null, stdout: 'partial\n' });
    await waitFor(async () => (await stack.exec(id, 'pgrep -f "sleep 100[1]"')).exitCode === 1);
    expect((await call('sandbox.exec', { id, argv: ['tail', '/dev/zero'] })).outcome).toBe(
      'out_of_memory',
    );
    expect(await stack.sh(id, 'sleep 1000 & echo returned')).toBe('returned');
  });

  test('has a timeout that does not count a pause', async () => {
    const { commandId } = await call('command.start', {
      id,
      script: 'read -r _',
      openStdin: true,
      timeoutMs: 8000,
    });
    const { updatedAt } = await call('sandbox.pause', { id });
    await waitFor(() => Date.now() > Date.parse(updatedAt) + 8000);
    await call('sandbox.resume', { id });
    await call('command.write', { id, commandId, data: '\n' });
    const { exit } = await call('command.read', { id, commandId, until: 'end', waitMs: 60_000 });
    expect(exit).toMatchObject({ outcome: 'exited', exitCode: 0 });
  });

  test('in the background can be listed, resized and signalled', async () => {
    const script = 'trap "stty size; exit 7" USR1; echo ready; while :; do sleep 0.1; done';
    const { commandId } = await call('command.start', {
      id,
      script,
      pty: { cols: 80, rows: 24 },
      openStdin: true,
    });
    await call('command.read', { id, commandId, waitMs: 60_000 });
    expect((await call('command.list', { id })).commands).toContainEqual(
      expect.objectContaining({ commandId, exit: null }),
    );
    await call('command.resize', { id, commandId, cols: 100, rows: 50 });
    await call('command.signal', { id, commandId, signal: 'SIGUSR1', tree: false });
    const { stdout, exit } = await call('command.read', {
      id,
      commandId,
      until: 'end',
      waitMs: 60_000,
    });
    expect([atob(stdout.data), exit?.exitCode]).toEqual(['ready\r\n50 100\r\n', 7]);
  });

  test('in a named shell keeps its folder and exports, also in a fork', async () => {
    await stack.sh(id, 'cd /var; export KEPT="a b"', { shell: 'main' });
    const [child] = (await call('sandbox.fork', { id })).sandboxes;
    const show = 'echo $PWD $KEPT $OFFSHOOT_SANDBOX_ID';
    for (const each of [id, child!.id])
      expect(await stack.sh(each, show, { shell: 'main' })).toBe(`/var a b ${each}`);
    await call('sandbox.delete', { id: child!.id });
    expect((await call('shell.list', { id })).shells).toEqual([{ name: 'main', cwd: '/var' }]);
    await call('shell.close', { id, name: 'main' });
    expect(await stack.sh(id, show, { shell: 'main' })).toBe(`/home/user ${id}`);
  });

  test('with large output fits one reply, and the rest is read as bytes', async () => {
    const result = await stack.exec(
      id,
      'head -c 1500000 /dev/urandom | tee big; head -c 400000 /dev/zero >&2',
    );
    expect(result).toMatchObject({ truncated: true, stdoutBytes: 1_500_000, stderrBytes: 400_000 });
    const pages = [];
    for await (const event of stack.client.follow({ id, commandId: result.commandId })) {
      if (event.type === 'output' && event.stream === 'stdout') pages.push(event.data);
    }
    expect(await stack.sh(id, 'md5sum <big')).toBe(`${md5(Buffer.concat(pages))}  -`);
  });
});

describe('files', () => {
  test('are written, listed, moved, watched and removed', async () => {
    await call('file.mkdir', { id, path: 'work' });
    const { watchId } = await call('watch.start', { id, path: 'work', recursive: true });
    const name = 'work/a "b"\né';
    const entry = await call('file.write', { id, path: name, data: 'hello', mode: 0o600 });
    expect(entry).toMatchObject({
      path: `/home/user/${name}`,
      sizeBytes: 5,
      mode: 0o600,
      owner: 'user',
    });
    await call('file.write', { id, path: name, data: 'J', offset: 0 });
    await call('file.move', { id, from: name, to: 'work/sub/b' });
    await call('file.symlink', { id, path: 'work/link', target: 'sub/b' });
    expect(await call('file.read', { id, path: 'work/link', maxBytes: 2 })).toMatchObject({
      data: btoa('Je'),
      next: 2,
      eof: false,
    });
    const { entries } = await call('file.list', { id, path: 'work', depth: 2 });
    expect(entries.map(({ name, type }) => `${name} ${type}`)).toEqual([
      'link symlink',
      'sub directory',
      'b file',
    ]);
    const { events } = await call('watch.read', { id, watchId, waitMs: 60_000 });
    expect(events[0]).toMatchObject({ type: 'create', path: expect.stringContaining('"b"') });
    await call('watch.stop', { id, watchId });

    await expect(call('file.remove', { id, path: 'work' })).rejects.toThrow(/not empty/i);
    await call('file.remove', { id, path: 'work', recursive: true });
    await expect(call('file.stat', { id, path: 'work' })).rejects.toMatchObject({
      code: 'not_found',
    });
  });

  test('on a full disk keep their old content', async () => {
    await stack.sh(id, 'mkdir /small; mount -t tmpfs -o size=16k small /small', { user: 'root' });
    const file = { id, path: '/small/f' };
    await call('file.write', { ...file, data: 'old' });
    const data = 'x'.repeat(100_000);
    for (const write of [
      () => call('file.write', { ...file, data }),
      () => call('file.write', { ...file, data, append: true }),
      () => stack.client.upload(file, data.repeat(10)),
    ]) {
      await expect(write()).rejects.toMatchObject({ code: 'no_space' });
      expect(await stack.sh(id, 'cd /small; ls -A; cat f')).toBe('f\nold');
    }
  });

  test('stream both ways, through a fork, and a broken upload changes nothing', async () => {
    const content = randomBytes(12 * MIB);
    async function* forking() {
      yield content.subarray(0, 6 * MIB);
      await call('sandbox.delete', { id: (await call('sandbox.fork', { id })).sandboxes[0]!.id });
      yield content.subarray(6 * MIB);
    }
    const file = { id, path: 'streams/data' };
    expect(await stack.client.upload({ ...file, mode: 0o750 }, forking())).toMatchObject({
      sizeBytes: 12 * MIB,
      mode: 0o750,
    });
    const names = async () =>
      (await call('file.list', { id, path: 'streams' })).entries.map(({ name }) => name);
    async function* breaking() {
      yield content.subarray(0, 2 * MIB);
      await waitFor(async () => (await names()).length === 2);
      throw new Error('the source broke');
    }
    await expect(stack.client.upload(file, breaking())).rejects.toThrow('the source broke');
    await waitFor(async () => expect(await names()).toEqual(['data']));
    expect(md5(await buffer(await stack.client.download(file)))).toBe(md5(content));

    await expect(stack.client.download({ id, path: 'nope' })).rejects.toMatchObject({
      code: 'not_found',
    });
    await expect(stack.client.upload({ id, path: '/etc' }, content)).rejects.toMatchObject({
      code: 'invalid_request',
    });
  });
});

test('a tunnel reaches a guest port, closes each way by itself, and survives a fork', async () => {
  await expect(stack.client.tunnel({ id, port: 7000 })).rejects.toMatchObject({
    code: 'connection_refused',
  });
  const server = `import socket
s = socket.create_server(("127.0.0.1", 7000)); print("listening", flush=True)
c, _ = s.accept(); c.sendall(c.makefile("rb").read().upper())`;
  const { commandId } = await call('command.start', { id, argv: ['python3', '-c', server] });
  await call('command.read', { id, commandId, waitMs: 60_000 });
  const socket = await stack.client.tunnel({ id, port: 7000 });
  socket.write('before ');
  await call('sandbox.delete', { id: (await call('sandbox.fork', { id })).sandboxes[0]!.id });
  expect(await text(socket.end('after'))).toBe('BEFORE AFTER');
});

test('50 pauses, by hand and by timeout, lose no file, and stacks stay shallow', async () => {
  const cycled = await stack.create();
  const sums = [];
  for (let cycle = 0; cycle < 50; cycle++) {
    const content = randomBytes(20_000);
    const path = `${cycle % 3 ? '/home/user' : '/dev/shm'}/f${cycle}`;
    await call('file.write', {
      id: cycled,
      path,
      data: content.toString('base64'),
      encoding: 'base64',
    });
    sums.push(`${md5(content)}  ${path}\n`);
    if (cycle % 3 === 1) await call('sandbox.exec', { id: cycled, argv: ['sync'] });
    if (cycle % 2) await call('sandbox.pause', { id: cycled });
    else {
      await call('sandbox.timeout', { id: cycled, timeoutMs: 1 });
      await waitFor(async () => (await call('sandbox.get', { id: cycled })).state === 'paused');
    }
    await call('sandbox.resume', { id: cycled, timeoutMs: null });
  }
  const check = 'sync; echo 3 >/proc/sys/vm/drop_caches; md5sum --check | grep -c OK';
  expect(await stack.sh(cycled, check, { user: 'root', stdin: sums.join('') })).toBe('50');
  const { snapshotId } = await call('sandbox.get', { id: cycled });
  const stored = `${stack.home}/nodes/node-1/snapshots/${snapshotId}.json`;
  expect(JSON.parse(readFileSync(stored, 'utf8')).manifest.memory.length).toBeLessThanOrEqual(33);
  await call('sandbox.delete', { id: cycled });
});

test('endless output and a fork bomb harm no neighbour, and grow no service', async () => {
  const names = ['gateway', 'vm-host-1', 'scheduler', 'nats', 'redis'];
  const pids = await Promise.all(names.map(async (name) => (await stack.ready(name)).pid));
  const heldMib = () =>
    pids.map(
      (pid) =>
        Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))![1]) / 1024,
    );
  const [loud, bombed] = [await stack.create(), await stack.create()];
  const before = heldMib();

  const flood = stack.exec(loud, 'yes >/dev/console & cat /dev/zero', { user: 'root' });
  const bomb = await call('command.start', {
    id: bombed,
    script: 'b() { b | b & }; b; sleep 1000',
  });
  const floodId = await waitFor(
    async () =>
      (await call('command.list', { id: loud })).commands.find(({ exit }) => !exit)?.commandId ??
      false,
  );
  await waitFor(async () => {
    expect(await stack.sh(id, 'echo neighbour')).toBe('neighbour');
    const { stdout } = await call('command.read', { id: loud, commandId: floodId, maxBytes: 0 });
    return stdout.totalBytes > 100 * MIB;
  });
  heldMib().forEach((mib, n) => expect(mib - before[n]!, names[n]).toBeLessThan(40));

  await call('command.signal', { id: loud, commandId: floodId, signal: 'SIGKILL' });
  expect(await flood).toMatchObject({ outcome: 'signalled', truncated: true });
  await call('command.signal', { id: bombed, commandId: bomb.commandId, signal: 'SIGKILL' });
  await waitFor(async () => expect(await stack.sh(bombed, 'echo calm')).toBe('calm'));
});
