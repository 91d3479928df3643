import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Offshoot, type CommandEvent } from '@offshoot/sdk';
import { startStack, TIMEOUT_SCALE, waitFor, type Stack } from '@offshoot/testing';
import { vmmOf } from '../node-resources';
import { startWitness } from '../witness';

// `npm run test:firecracker` runs this file too.
let stack: Stack;

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const get = (id: string) => call('sandbox.get', { id });
const parked = (id: string) =>
  waitFor(async () => {
    const sandbox = await get(id);
    return sandbox.state === 'paused' && sandbox.parked && sandbox;
  });

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_POOL_SIZE: '1' } });
});
afterEach(() => stack.deleteAll());
afterAll(() => stack?.stop());

test('an idle sandbox gives up its VM, and a command, a file or a port wakes it as it was', async () => {
  const id = (await stack.cli('create', 'base', '--idle', '1')).trim();
  const { deadline } = await get(id);
  const witness = await startWitness(stack, id);
  const server = `import socket
server = socket.create_server(("", 8000))
print("up", flush=True)
while True:
    with server.accept()[0] as peer:
        peer.recv(4096)
        peer.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nawake")`;
  const { commandId } = await call('command.start', { id, argv: ['python3', '-c', server] });
  await waitFor(async () => (await call('command.read', { id, commandId })).stdout.data);
  const { proxyUrl, token } = await call('port.url', { id, port: 8000 });
  const headers = {
    'offshoot-sandbox-id': id,
    'offshoot-sandbox-port': '8000',
    'offshoot-token': token,
  };

  for (const wake of [
    () => stack.sh(id, 'echo awake'),
    () => stack.client.upload({ id, path: 'note' }, 'awake').then(() => 'awake'),
    async () => atob((await call('file.read', { id, path: 'note' })).data),
    async () => (await fetch(proxyUrl, { headers })).text(),
  ]) {
    expect(await parked(id)).toMatchObject({ deadline, cause: 'it was idle' });
    await waitFor(() => expect(() => vmmOf(stack, id)).toThrow());
    expect(await wake()).toBe('awake');
  }
  await witness(id, 1);
  expect((await get(id)).deadline).toBe(deadline);
});

test('a follower neither keeps it awake nor notices that it slept', async () => {
  const sandbox = await Offshoot.from(stack.client).sandbox.create({ template: 'base' });
  const { id } = sandbox;
  const command = await sandbox.spawn('echo ready; read -r line; echo "$line"', {
    openStdin: true,
  });
  const events: CommandEvent[] = [];
  const following = (async () => {
    for await (const event of command) events.push(event);
  })();
  await using watch = await sandbox.watch('/tmp');
  const change = watch[Symbol.asyncIterator]().next();
  await waitFor(() => events.length > 0);
  await stack.cli('update', id, '--idle', '1');
  const { epoch } = await parked(id);
  const again = { id, commandId: command.commandId, stdoutOffset: 6, waitMs: 100 };
  expect(await call('command.read', again)).toMatchObject({
    stdout: { data: '', next: 6 },
    done: false,
  });
  expect(await get(id)).toMatchObject({ state: 'paused', epoch });

  await command.write('typed\n');
  await following;
  expect(events.map((each) => (each.type === 'output' ? `${each.data}` : each.type))).toEqual([
    'ready\n',
    'typed\n',
    'exit',
  ]);
  await sandbox.writeFile('/tmp/new', '');
  expect((await change).value).toMatchObject({ path: '/tmp/new' });
  await parked(id);
  const whole = await call('command.read', { ...again, stdoutOffset: 0 });
  expect(atob(whole.stdout.data)).toBe('ready\ntyped\n');
});

test('work in the background, an awaited sleep and an open connection are not idleness', async () => {
  const [working, sleeping, connected, control] = await Promise.all(
    [1, 2, 3, 4].map(() => stack.create()),
  );
  await stack.sh(working!, 'while date >>log; do sleep 0.2; done >/dev/null 2>&1 &');
  const { commandId } = await call('command.start', { id: sleeping!, argv: ['sleep', '1000'] });
  const follower = call('command.read', { id: sleeping!, commandId, waitMs: 60_000 });
  const listener = 'import socket as s, signal; it = s.create_server(("", 8000)); signal.pause()';
  await call('command.start', { id: connected!, argv: ['python3', '-c', listener] });
  await using patient = await stack.connect('http', 60_000 * TIMEOUT_SCALE);
  const socket = await patient.tunnel({ id: connected!, port: 8000 });
  const busy = [working!, sleeping!, connected!];
  for (const id of [...busy, control!]) await call('sandbox.update', { id, idleMs: 1000 });

  await parked(control!);
  await sleep(2000);
  for (const id of busy) expect(await get(id)).toMatchObject({ state: 'running', epoch: 1 });
  await call('command.signal', { id: sleeping!, commandId });
  await follower;
  socket.destroy();
  await parked(sleeping!);
});

test('a pause, or the timeout, holds for a parked sandbox too', async () => {
  const [paused, timed] = await Promise.all([1, 2].map(() => stack.create({ idleMs: 1000 })));
  await Promise.all([parked(paused!), parked(timed!)]);
  expect(await call('sandbox.pause', { id: paused! })).toMatchObject({
    parked: false,
    deadline: null,
  });
  await expect(stack.exec(paused!, 'true')).rejects.toMatchObject({ code: 'wrong_state' });
  await call('sandbox.timeout', { id: timed!, timeoutMs: 1, onTimeout: 'delete' });
  await waitFor(() => expect(get(timed!)).rejects.toThrow('its timeout passed'));
});

test('a node that is short of memory parks what is idle, whatever its policy', async () => {
  await stack.down();
  stack.env.OFFSHOOT_PARK_BELOW_MIB = `${2 ** 30}`;
  await stack.up();
  const id = await stack.create();
  await stack.sh(id, 'echo kept >/dev/shm/note');
  expect(await parked(id)).toMatchObject({
    idleMs: null,
    cause: expect.stringContaining('short of memory'),
  });
  expect(await stack.sh(id, 'cat /dev/shm/note')).toBe('kept');
});
