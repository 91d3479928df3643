import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Offshoot, type GroupHandle, type MemberResult } from '@offshoot/sdk';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { vmmOf } from '../node-resources';
import { startWitness } from '../witness';

// Two real nodes. The scheduler's own tests have large groups, among fake ones.
let stack: Stack;
let offshoot: Offshoot;

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const byIndex = (results: MemberResult[]) => results.sort((a, b) => a.index - b.index);

async function onAll(group: GroupHandle, script: string) {
  const results: MemberResult[] = [];
  for await (const each of group.exec(script)) results.push(each);
  return byIndex(results);
}

async function crash(id: string) {
  const { epoch, nodeId } = await call('sandbox.get', { id });
  process.kill(vmmOf(stack, id, nodeId), 'SIGKILL');
  await waitFor(async () => {
    const now = await call('sandbox.get', { id });
    return now.state === 'lost' || (now.state === 'running' && now.epoch > epoch);
  });
}

beforeAll(async () => {
  stack = await startStack({ booted: true, nodes: 2, env: { OFFSHOOT_POOL_SIZE: '1' } });
  offshoot = Offshoot.from(stack.client);
});
afterEach(async () => {
  expect((await call('sandbox.list', {})).sandboxes).toEqual([]);
  expect((await call('group.list', {})).groups).toEqual([]);
  const { templates } = await call('template.list', {});
  expect(templates.filter(({ kind }) => kind === 'snapshot')).toEqual([]);
});
afterAll(() => stack?.stop());

test('a group spreads over the nodes, gives each its index and seed, and has one bill and one delete', async () => {
  const id = (await stack.cli('group', 'create', 'base', '--count', '3', '--seed', '7')).trim();
  const { members } = JSON.parse(await stack.cli('group', 'inspect', id, '--json'));
  expect(new Set(members.map(({ nodeId }) => nodeId)).size).toBe(2);
  expect(new Set(members.map(({ seed }) => seed)).size).toBe(3);
  const script =
    'echo $OFFSHOOT_MEMBER_INDEX/$OFFSHOOT_GROUP_SIZE $OFFSHOOT_MEMBER_SEED $OFFSHOOT_SEED';
  const lines = (await stack.cli('group', 'exec', id, '--', 'sh', '-c', script)).match(/.+/g)!;
  expect(lines.sort()).toEqual(
    members.map(({ index, seed }) => `[${index}] ${index}/3 ${seed} ${seed}`),
  );
  await expect(
    stack.cli('group', 'exec', id, '--', 'sh', '-c', 'exit $OFFSHOOT_MEMBER_INDEX'),
  ).rejects.toMatchObject({
    code: 1,
    stderr: expect.stringContaining('[2] it exited with 2\n'),
  });

  await stack.cli('group', 'rm', id);
  await waitFor(async () =>
    expect(JSON.parse(await stack.cli('usage', '--group', id, '--json')).sandboxes).toBe(3),
  );
  await expect(call('group.get', { id })).rejects.toThrow(`group ${id} was deleted`);
});

test("results come as they end, and the gateway's death runs no command twice", async () => {
  await using group = await offshoot.group.create({ template: 'base', count: 2 });
  const script =
    'echo ran >>runs; until [ $OFFSHOOT_MEMBER_INDEX = 1 -o -e go ]; do sleep 0.2; done; cat runs';
  const request = { id: group.id, script, waitMs: 60_000 };
  const first = await call('group.exec', request);
  expect(first.results).toMatchObject([{ index: 1, result: { stdout: 'ran\n' } }]);
  await waitFor(() => group.members[0]!.file.stat({ path: 'runs' }));
  await stack.restart('gateway');
  await waitFor(() => group.members[0]!.writeFile('go', ''));
  expect(await call('group.exec', { ...request, after: first.next! })).toMatchObject({
    results: [{ index: 0, result: { stdout: 'ran\n' } }],
    next: null,
  });
});

test("a member that is lost before its first command starts over from the group's state", async () => {
  const from = await stack.create();
  const witness = await startWitness(stack, from);
  await using group = await offshoot.group.create({ from, count: 2 });
  await call('sandbox.delete', { id: from });
  const [early, late] = group.members.map(({ id }) => id);
  await crash(early!);
  await witness(early!, 1);
  await witness(late!, 1);
  await crash(late!);
  expect(await onAll(group, 'echo $OFFSHOOT_MEMBER_INDEX')).toMatchObject([
    { id: early, replaced: 0, result: { stdout: '0\n' } },
    { id: late, replaced: 0, result: { outcome: 'sandbox_lost', exitCode: null } },
  ]);
});

test('with "replace", so does one that has worked, and it is marked', async () => {
  await using group = await offshoot.group.create({ template: 'base', count: 1, replace: true });
  const { id } = group.members[0]!;
  const working = onAll(group, ': >work; sleep 1000');
  await waitFor(() => call('file.stat', { id, path: 'work' }));
  await crash(id);
  expect(await working).toMatchObject([{ result: { outcome: 'sandbox_lost' } }]);
  await waitFor(async () => (await group.get()).members[0]!.state === 'running');
  expect(await onAll(group, 'test -e work')).toMatchObject([
    { id, replaced: 1, result: { exitCode: 1 } },
  ]);
});

test('a spent budget stops the members and loses nothing, and the deadline deletes them', async () => {
  const group = await offshoot.group.create({ template: 'base', count: 2 });
  await onAll(group, 'echo kept >work');
  await group.update({ budgetUsd: '0.000000001' });
  await waitFor(async () => (await group.get()).members.every((m) => m.state === 'paused'));
  expect(await group.get()).toMatchObject({ state: 'spent' });
  const refused = { result: null, error: { code: 'quota_exceeded' } };
  expect(await onAll(group, 'true')).toMatchObject([refused, refused]);
  expect(Number((await group.usage()).costUsd)).toBeGreaterThan(1e-9);

  await stack.cli('group', 'update', group.id, '--budget', '5');
  expect((await onAll(group, 'cat work')).map(({ result }) => result?.stdout)).toEqual([
    'kept\n',
    'kept\n',
  ]);
  await group.update({ timeoutMs: 1 });
  await waitFor(() => expect(group.get()).rejects.toThrow('deleted: its timeout passed'));
});

test('a group over quota is refused, and nothing starts', async () => {
  await call('quota.set', { project: 'default', runningSandboxes: 2 });
  await expect(call('group.create', { template: 'base', count: 3 })).rejects.toMatchObject({
    code: 'quota_exceeded',
    message: expect.stringMatching(/"runningSandboxes" .* is 2: it has 0 in use, and this needs 3/),
  });
});
