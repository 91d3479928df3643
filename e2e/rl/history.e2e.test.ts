import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { Offshoot } from '@offshoot/sdk';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { startWitness } from '../witness';

// Two real nodes. `npm run test:firecracker` runs this file too.
let stack: Stack;
let id: string;

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const peek = (of: string, script: string) => stack.sh(of, script, { skipStep: true });
const stepsOf = async (of: string) => (await call('history.list', { id: of })).steps;
const tree = async (of: string) =>
  (await stepsOf(of)).map(({ number, parent }) => [number, parent]);

beforeAll(async () => {
  stack = await startStack({ booted: true, nodes: 2, env: { OFFSHOOT_POOL_SIZE: '1' } });
});
afterAll(() => stack?.stop());

test('a rewind brings back memory and files under the same id, and loses no branch', async () => {
  id = (await stack.cli('create', 'base', '--history')).trim();
  const { deadline } = await call('sandbox.get', { id });
  const witness = await startWitness(stack, id);
  const first = await stack.exec(id, 'echo one >log; echo said; echo oh >&2; exit 3');
  expect(first).toMatchObject({ exitCode: 3, step: 1 });
  await witness(id, 1);
  await stack.cli('exec', id, '--no-stdin', '--', 'sh', '-c', 'echo two >>log; cat log');
  await witness(id, 2);
  const identity = 'cat /etc/machine-id /etc/hostname';
  const [before, draw] = [await peek(id, identity), 'od -An -N16 -tx8 /dev/urandom'];

  const inFlight = stack.exec(id, ': >/tmp/began; sleep 1000');
  await waitFor(() => call('file.stat', { id, path: '/tmp/began' }));
  await stack.cli('rewind', id, '--step', '1');
  expect(await inFlight).toMatchObject({ outcome: 'sandbox_lost', exitCode: null });
  expect(await call('sandbox.get', { id })).toMatchObject({ state: 'running', step: 1, deadline });
  const drawn = await peek(id, draw);
  await witness(id, 1);
  expect(await peek(id, identity)).toBe(before);
  expect(await stack.exec(id, 'echo other >>log; cat log')).toMatchObject({
    stdout: 'one\nother\n',
    step: 3,
  });

  await call('sandbox.rewind', { id, step: 1 });
  expect(await peek(id, draw)).not.toBe(drawn);
  await call('sandbox.pause', { id });
  await call('sandbox.rewind', { id, step: 2 });
  expect(await peek(id, 'cat log')).toBe('one\ntwo');
  await witness(id, 2);
  expect(await tree(id)).toEqual([
    [0, null],
    [1, 0],
    [2, 1],
    [3, 1],
  ]);
});

test('steps hold their commands, and export as the line that leads to one', async () => {
  const [zero, one, two] = JSON.parse(await stack.cli('history', id, '--json'));
  expect(zero).toMatchObject({ command: null, durability: expect.any(String) });
  expect(one.command).toMatchObject({ exitCode: 3, stdout: 'said\n', stderr: 'oh\n', argv: null });
  expect(two.command).toMatchObject({ outcome: 'exited', stdout: 'one\ntwo\n', truncated: false });
  expect(two.command.argv).toEqual(['sh', '-c', 'echo two >>log; cat log']);
  const numbers = (text: string) => text.match(/.+/g)!.map((line) => JSON.parse(line).number);
  expect(numbers(await stack.cli('history', id, '--export'))).toEqual([0, 1, 2]);
  expect(numbers((await call('history.export', { id, step: 3 })).text)).toEqual([0, 1, 3]);
});

test('a fork of any step runs on any node, with a history of its own', async () => {
  const { sandboxes } = await call('sandbox.fork', { id, step: 3, count: 2, spread: true });
  expect(new Set(sandboxes.map(({ nodeId }) => nodeId)).size).toBe(2);
  for (const child of sandboxes) {
    expect(child).toMatchObject({ parentId: id, parentStep: 3, step: 0 });
    expect(await peek(child.id, 'cat log; hostname')).toBe(`one\nother\n${child.id}`);
    await call('sandbox.delete', { id: child.id });
  }
  const blank = (await stack.cli('fork', id, '--step', '0', '--no-history')).trim();
  const { exitCode, step } = await stack.exec(blank, 'test -e log');
  expect([exitCode, step]).toEqual([1, undefined]);
  await call('sandbox.delete', { id: blank });
  expect(await peek(id, 'cat log')).toBe('one\ntwo');
});

test('a diff lists what changed between any two steps, and its patch applies', async () => {
  expect(await stack.cli('diff', id, '--from', '2', '--to', '3')).toBe('M /home/user/log\n');

  const sandbox = await Offshoot.from(stack.client).sandbox.create({
    template: 'base',
    history: true,
  });
  const scripts = [
    `mkdir repo repo/.git; cd repo; printf 'a\\nb\\n' | tee same edited gone tool link >.git/x`,
    `cd repo; cp same x; mv x same; printf 'a\\nc' >edited; rm gone link .git/x; chmod +x tool
    ln -s same link; mkdir 'new ü'; printf '\\0\\377' >'new ü/a "b'; : >empty; : >skip.pyc`,
  ];
  const [applied, expected] = ['applied', 'expected'].map((name) => join(stack.home, name));
  for (const [at, dir] of [applied, expected].entries()) {
    await sandbox.exec(scripts[at]!, { check: true });
    mkdirSync(dir!);
    for (const script of scripts.slice(0, at + 1))
      execFileSync('sh', ['-ec', script], { cwd: dir });
  }
  const between = { from: 1, to: 2, path: '/home/user/repo/', exclude: ['*.pyc'] };
  const { changes } = await sandbox.history.diff(between);
  expect(changes.map(({ change, path }) => `${change} ${path.slice(between.path.length)}`)).toEqual(
    [
      ...['removed .git/x', 'modified edited', 'added empty', 'removed gone', 'modified link'],
      ...['added new ü', 'added new ü/a "b', 'modified tool'],
    ],
  );
  const input = await sandbox.history.patch(between);
  execFileSync('git', ['apply'], {
    cwd: join(applied!, 'repo'),
    input,
    env: { ...process.env, GIT_DIR: '/dev/null' },
  });
  const listing = (dir: string) =>
    execFileSync(
      'sh',
      ['-c', 'rm -rf .git skip.pyc; ls -RF; find . -type f -print0 | sort -z | xargs -0 cksum'],
      { cwd: join(dir, 'repo'), encoding: 'utf8' },
    );
  expect(listing(applied!)).toBe(listing(expected!));
  await sandbox.delete();
});

test('a step that does not exist is refused, and nothing changes', async () => {
  const before = await call('sandbox.get', { id });
  for (const name of ['sandbox.rewind', 'sandbox.fork', 'history.get', 'history.export'] as const) {
    await expect(call(name, { id, step: 4 })).rejects.toMatchObject({
      code: 'not_found',
      message: `sandbox ${id} has no step 4: its latest is 3`,
    });
  }
  await expect(call('history.diff', { id, from: 0, to: 4 })).rejects.toThrow('has no step 4');
  expect((await call('sandbox.list', {})).sandboxes).toMatchObject([{ id, epoch: before.epoch }]);
  await call('sandbox.delete', { id });
});

test('retention lets old states go and keeps their records, and a delete frees all', async () => {
  const offshoot = Offshoot.from(stack.client);
  const history = { keepSteps: 2, outputBytes: 4 };
  const sandbox = await offshoot.sandbox.create({ template: 'base', history });
  await sandbox.exec('echo 123456789', { idempotencyKey: 'once' });
  expect((await sandbox.exec('echo 123456789', { idempotencyKey: 'once' })).step).toBe(1);
  const { signal } = new AbortController();
  expect((await sandbox.exec(['touch', 'two'], { signal })).step).toBe(2);
  await sandbox.writeFile('three', '');
  expect(await sandbox.history.record()).toMatchObject({ number: 3, command: null });

  const steps = await stepsOf(sandbox.id);
  expect(steps.map(({ durability }) => durability !== null)).toEqual([true, false, true, true]);
  expect(steps[1]!.command).toMatchObject({ stdout: '1234', truncated: true, stdoutBytes: 10 });
  await expect(sandbox.rewind({ step: 1 })).rejects.toThrow(/no state: .* "keepSteps"/);
  const held = () =>
    ['node-1', 'node-2'].flatMap((node) =>
      readdirSync(join(stack.home, 'nodes', node, 'snapshots')).filter((n) => n.endsWith('.json')),
    );
  await waitFor(() => held().length === 3);
  await sandbox.rewind({ step: 2 });
  expect(await peek(sandbox.id, 'ls t*')).toBe('two');
  await sandbox.delete();
  await waitFor(() => held().length === 0);
});
