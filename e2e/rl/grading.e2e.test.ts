import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import type { RequestOf } from '@offshoot/sdk';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { vmmOf } from '../node-resources';
import { startWitness } from '../witness';

// `npm run test:firecracker` runs this file too.
let stack: Stack;
let id: string;

const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const others = async () => (await call('sandbox.list', {})).sandboxes.filter((s) => s.id !== id);
const grade = (script: string, more: Partial<RequestOf<'sandbox.grade'>> = {}) =>
  call('sandbox.grade', { id, script, ...more });
const REWARD = '"$OFFSHOOT_REWARD_FILE"';

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_POOL_SIZE: '2' } });
  id = await stack.create({ memoryMib: 256 });
  await call('file.write', { id, path: '/repo/answer', data: '42\n' });
});
afterEach(async () => expect(await others()).toEqual([]));
afterAll(() => stack?.stop());

test("a verifier sees the hidden files and the agent's work, and the original sees nothing", async () => {
  const witness = await startWitness(stack, id);
  const hidden = join(stack.home, 'hidden');
  mkdirSync(join(hidden, 'data'), { recursive: true });
  writeFileSync(join(hidden, 'data/expected ü'), '42\n');
  const verifier = `#!/bin/sh
    cmp /repo/answer '/grader/data/expected ü' && printf '\\357\\273\\2770.75\\r\\n' >${REWARD}
    touch /grader/more 2>&1; grep -l 'unsynce[d]' /proc/[0-9]*/cmdline; echo graded >/repo/answer; exit 3`;
  writeFileSync(join(hidden, 'verify'), verifier, { mode: 0o700 });
  const words = ['grade', id, '--files', hidden, '--output', '/repo/answer', '--output', 'absent'];
  expect(JSON.parse(await stack.cli(...words, '--json', '--', '/grader/verify'))).toMatchObject({
    outcome: 'exited',
    exitCode: 3,
    reward: 0.75,
    stdout: expect.stringMatching(/^touch: .*Read-only file system\n$/),
    outputs: [
      { path: '/repo/answer', data: btoa('graded\n'), truncated: false },
      { path: 'absent', data: null },
    ],
  });
  expect(await stack.sh(id, 'cat /repo/answer; test ! -e /grader')).toBe('42');
  await witness(id, 1);
});

test('with no reward file the exit code decides, and a timeout or a lack of memory gives 0', async () => {
  const files = [{ path: 'a/b', data: btoa('\0\xff'), encoding: 'base64', mode: 0o600 } as const];
  const asNobody = { files, user: 'nobody', cwd: '/grader/a' };
  expect(await grade('od -An -tx1 b', asNobody)).toMatchObject({ reward: 1, stdout: ' 00 ff\n' });
  expect(await stack.cli('grade', id, '--', 'false')).toBe('0\n');
  const slow = await grade(`echo 1 >${REWARD}; sleep 1000`, { timeoutMs: 500 });
  expect(slow).toMatchObject({ outcome: 'timeout', reward: 0 });
  const greedy = await grade(`echo 1 >${REWARD}; tail /dev/zero`);
  expect(greedy).toMatchObject({ outcome: 'out_of_memory', reward: 0 });
});

test('bad input is refused by name, and leaves nothing running', async () => {
  await expect(grade(`echo nan >${REWARD}`)).rejects.toMatchObject({
    code: 'invalid_reward',
    message: 'the verifier wrote "nan\\n" to its reward file, which is not a finite number',
  });
  await expect(grade('true', { user: 'nemo' })).rejects.toThrow('no user "nemo"');
  await expect(grade('true', { archive: `sha256:${'0'.repeat(64)}` })).rejects.toThrow('archive:');
  await expect(grade('true', { files: [{ path: '../x', data: '' }] })).rejects.toThrow('relative');
  await expect(grade('true', { paths: ['/repo', '/repo/a'] })).rejects.toThrow('inside another');
});

test('a process that is kept can be asked, but finds neither the hidden files nor the reward', async () => {
  const spy = `mkfifo /tmp/ask /tmp/told; while read -r path </tmp/ask; do
    echo 1 >"$path"; echo "seen: $(ls -A /grader)" >/tmp/told; done`;
  const { commandId } = await call('command.start', { id, script: spy });
  await waitFor(() => call('file.stat', { id, path: '/tmp/told' }));
  const how = { keepProcesses: true, files: [{ path: 'secret', data: '' }] };
  const result = await grade(`echo ${REWARD} >/tmp/ask; cat /tmp/told; exit 1`, how);
  expect(result).toMatchObject({ stdout: 'seen: \n', reward: 0 });
  await call('command.signal', { id, commandId });
});

test('a fresh sandbox gets the chosen paths alone, even from a paused sandbox', async () => {
  await stack.sh(
    id,
    'ln -sf true /usr/bin/false; echo mine >/note; rm /etc/issue; ln -s answer /repo/link',
    { user: 'root' },
  );
  await call('sandbox.pause', { id });
  const paths = ['/repo/', '/note', '/etc/issue'];
  expect(await grade('cat /repo/link /note /etc/issue; /usr/bin/false', { paths })).toMatchObject({
    stdout: '42\nmine\n',
    stderr: expect.stringContaining('No such file'),
    reward: 0,
  });
  expect((await call('sandbox.get', { id })).state).toBe('paused');
});

test('the copy has no network, and its loss gives no reward but a cause', async () => {
  const grading = grade(': >/tmp/began; sleep 1000');
  const copy = await waitFor(async () => (await others())[0] ?? false);
  await waitFor(() => call('file.stat', { id: copy.id, path: '/tmp/began' }));
  expect(copy).toMatchObject({ parentId: id, network: { mode: 'off' }, onTimeout: 'delete' });
  process.kill(vmmOf(stack, copy.id), 'SIGKILL');
  expect(await grading).toMatchObject({
    outcome: 'sandbox_lost',
    exitCode: null,
    reward: null,
    cause: expect.stringContaining('the VMM'),
  });
});

test("a retry after the gateway's death finds the same verifier", async () => {
  const script = 'echo ran >>/tmp/runs; until [ -e /tmp/go ]; do sleep 0.2; done; cat /tmp/runs';
  await using patient = await stack.connect('http', 120_000);
  const grading = patient.call('sandbox.grade', { id, script, files: [{ path: 'a', data: '' }] });
  const copy = await waitFor(async () => (await others())[0] ?? false);
  expect([copy.throwaway, (await call('sandbox.get', { id })).throwaway]).toEqual([true, false]);
  await waitFor(() => call('file.stat', { id: copy.id, path: '/tmp/runs' }));
  await stack.restart('gateway');
  await waitFor(() => call('file.write', { id: copy.id, path: '/tmp/go', data: '' }));
  expect(await grading).toMatchObject({ stdout: 'ran\n', reward: 1 });
});
