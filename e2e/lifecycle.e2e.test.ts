import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { startStack, TIMEOUT_SCALE, waitFor, type Stack } from '@offshoot/testing';
import { startWitness } from './witness';

// The main path on real VMs. `npm run test:firecracker` runs this file too, often under double
// emulation, so it starts few guests and few programs.
let stack: Stack;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const stateOf = async (id: string) => (await call('sandbox.get', { id })).state;

beforeAll(async () => {
  stack = await startStack({ env: { OFFSHOOT_POOL_SIZE: '2' } });
  const { vmm, frontEnd } = (await call('node.list', {})).nodes[0]!;
  console.log(`testing ${vmm.name} ${vmm.version} on ${vmm.accelerator} with ${frontEnd}`);
  expect(vmm.name).toBe(process.env.OFFSHOOT_VMM ?? vmm.name);
  expect(frontEnd).toBe(process.env.OFFSHOOT_FRONT_END ?? frontEnd);
});
afterEach(() => stack.deleteAll());
afterAll(() => stack?.stop());

describe('a sandbox', () => {
  test('is created, used, listed and deleted', async () => {
    const made = await call('sandbox.create', {
      template: 'base',
      env: { A: 'b c' },
      labels: { team: 'x' },
    });
    const { id } = made;
    expect(made).toMatchObject({
      state: 'running',
      nodeId: 'node-1',
      vcpus: 1,
      memoryMib: 512,
      epoch: 1,
    });
    expect(
      await stack.exec(id, 'echo "$A $USER $PWD $OFFSHOOT_SANDBOX_ID"; echo e >&2; exit 3'),
    ).toMatchObject({
      outcome: 'exited',
      exitCode: 3,
      stdout: `b c user /home/user ${id}\n`,
      stderr: 'e\n',
      truncated: false,
    });
    expect(await call('sandbox.get', { id })).toEqual(made);
    expect((await call('sandbox.list', { labels: { team: 'x' } })).sandboxes).toEqual([made]);
    expect((await call('sandbox.list', { labels: { team: 'y' } })).sandboxes).toEqual([]);

    expect((await call('sandbox.delete', { id })).state).toBe('deleted');
    await expect(call('sandbox.get', { id })).rejects.toMatchObject({ code: 'not_found' });
    await expect(stack.exec(id, 'true')).rejects.toMatchObject({ code: 'not_found' });
  });

  test('keeps processes, memory, open files and unsynced writes through pauses', async () => {
    const id = await stack.create();
    const ask = await startWitness(stack, id);
    const identity = 'cat /etc/machine-id /proc/sys/kernel/random/boot_id /etc/hostname';
    const before = await stack.sh(id, identity);
    for (const round of [1, 2]) {
      expect(await call('sandbox.pause', { id })).toMatchObject({
        state: 'paused',
        durability: 'node',
        deadline: null,
      });
      await expect(stack.exec(id, 'true')).rejects.toMatchObject({ code: 'wrong_state' });
      expect(await call('sandbox.resume', { id })).toMatchObject({
        state: 'running',
        epoch: round + 1,
      });
      await ask(id, round);
    }
    expect(await stack.sh(id, identity)).toBe(before);
  });

  test('forks into children that start as it was, and then differ', async () => {
    const id = await stack.create({ env: { A: 'inherited' }, labels: { team: 'x' } });
    const ask = await startWitness(stack, id);
    await ask(id, 1);
    const { sandboxes } = await call('sandbox.fork', { id, count: 2 });
    const child = { state: 'running', parentId: id, labels: { team: 'x' } };
    expect(sandboxes).toMatchObject([child, child]);
    const family = [id, ...sandboxes.map((each) => each.id)];

    const own = `od -An -N16 -tx1 /dev/urandom; cat /etc/machine-id /proc/sys/kernel/random/boot_id
      echo $A $HOSTNAME | tee -a ~/own`;
    const answers = await Promise.all(family.map((id) => stack.sh(id, own)));
    expect(new Set(answers.flatMap((answer) => answer.split('\n'))).size).toBe(12);
    for (const id of family) {
      await ask(id, 2);
      expect(atob((await call('file.read', { id, path: 'own' })).data)).toBe(`inherited ${id}\n`);
    }

    // A child needs nothing of its parent.
    await call('sandbox.delete', { id });
    await call('sandbox.pause', { id: family[1]! });
    const [grandchild] = (await call('sandbox.fork', { id: family[1]! })).sandboxes;
    expect(await stateOf(family[1]!)).toBe('paused');
    await ask(grandchild!.id, 3);
  });

  test('becomes a template, which its sandboxes outlive', async () => {
    const id = await stack.create();
    const ask = await startWitness(stack, id);
    const snapshot = await call('sandbox.snapshot', { id, name: 'warm' });
    expect(snapshot).toMatchObject({ name: 'warm', kind: 'snapshot', sandboxId: id });
    await ask(id, 1);
    for (const name of ['warm', 'base']) {
      await expect(call('sandbox.snapshot', { id, name })).rejects.toMatchObject({
        code: 'already_exists',
      });
    }
    await call('sandbox.delete', { id });

    const names = async () =>
      (await call('template.list', {})).templates
        .filter(({ assembled }) => assembled === undefined)
        .map(({ name }) => name);
    expect(await names()).toEqual(['base', 'warm']);
    const [byName, byId] = [
      await stack.create({ template: 'warm' }),
      await stack.create({ template: snapshot.id }),
    ];
    await expect(stack.create({ template: 'warm', memoryMib: 1024 })).rejects.toThrow(
      /memoryMib.*512/,
    );
    await call('sandbox.pause', { id: byId });
    await call('template.delete', { name: 'warm' });
    expect(await names()).toEqual(['base']);
    await expect(stack.create({ template: 'warm' })).rejects.toMatchObject({ code: 'not_found' });
    await call('sandbox.resume', { id: byId });
    for (const id of [byName, byId]) await ask(id, 1);
  });

  test('has the right time before any of its programs runs again', async () => {
    const id = await stack.create();
    // Once its clock is set back, this loop prints every time that it reads.
    const script = `date -s '2001-01-01' >/dev/null; mkfifo /tmp/never; exec 3<>/tmp/never
      while :; do echo "$(</proc/sys/kernel/hostname) $EPOCHSECONDS"; read -t 0.01 -u 3; done`;
    const { commandId } = await call('command.start', { id, script, user: 'root' });
    await waitFor(
      async () => (await call('command.read', { id, commandId })).stdout.totalBytes > 0,
    );
    await call('sandbox.pause', { id });
    const earliest = Math.floor(Date.now() / 1000) - 1;
    const [child] = (await call('sandbox.fork', { id })).sandboxes;
    await call('sandbox.resume', { id });

    for (const each of [id, child!.id]) {
      const seconds = Number(await stack.sh(each, 'echo $EPOCHSECONDS'));
      expect(seconds).toBeGreaterThanOrEqual(earliest);
      expect(seconds).toBeLessThanOrEqual(Date.now() / 1000 + 1);
    }
    const lines = await waitFor(async () => {
      const { stdout } = await call('command.read', { id: child!.id, commandId });
      const own = atob(stdout.data)
        .split('\n')
        .slice(0, -1)
        .filter((line) => line.startsWith(child!.id));
      return own.length > 0 && own;
    });
    expect(lines.filter((line) => Number(line.split(' ')[1]) < earliest)).toEqual([]);
  });

  test('keeps an exec waiting through a fork and a pause', async () => {
    const id = await stack.create();
    const script = 'echo one; mkfifo ~/gate; read -r word <~/gate; echo $word';
    const exec = stack.exec(id, script);
    await waitFor(() => call('file.stat', { id, path: 'gate' }));
    const [child] = (await call('sandbox.fork', { id })).sandboxes;
    await call('sandbox.pause', { id });
    await call('sandbox.resume', { id });
    await stack.sh(id, 'echo parent >~/gate');
    const { commandId, ...result } = await exec;
    expect(result).toMatchObject({ outcome: 'exited', exitCode: 0, stdout: 'one\nparent\n' });

    await stack.sh(child!.id, 'echo child >~/gate');
    const rest = await call('command.read', {
      id: child!.id,
      commandId,
      stdoutOffset: 4,
      until: 'end',
      waitMs: 60_000,
    });
    expect([atob(rest.stdout.data), rest.done]).toEqual(['child\n', true]);
  });

  test('is paused or deleted when its timeout passes, unless that is extended', async () => {
    const id = await stack.create({ timeoutMs: 600_000 * TIMEOUT_SCALE });
    const before = await call('sandbox.get', { id });
    const extended = await call('sandbox.timeout', { id, timeoutMs: 1_200_000 * TIMEOUT_SCALE });
    expect(extended.deadline! > before.deadline!).toBe(true);
    expect((await call('sandbox.timeout', { id, timeoutMs: null })).deadline).toBeNull();

    await call('file.write', { id, path: 'kept', data: 'yes' });
    await call('sandbox.timeout', { id, timeoutMs: 1 });
    await waitFor(async () => (await stateOf(id)) === 'paused');
    expect((await call('sandbox.get', { id })).cause).toMatch(/timeout/);
    await call('sandbox.resume', { id, timeoutMs: null });
    expect(atob((await call('file.read', { id, path: 'kept' })).data)).toBe('yes');

    await call('sandbox.timeout', { id, timeoutMs: 1, onTimeout: 'delete' });
    await waitFor(() =>
      expect(call('sandbox.get', { id })).rejects.toThrow(/deleted: its timeout/),
    );
  });

  test('is paused by `down`, and goes on after the next `up`', async () => {
    const id = await stack.create();
    const ask = await startWitness(stack, id);
    await call('sandbox.snapshot', { id, name: 'kept' });
    await stack.down();
    await stack.up();
    expect(await call('sandbox.get', { id })).toMatchObject({
      state: 'paused',
      cause: 'its node stopped',
    });
    await call('sandbox.resume', { id });
    await ask(id, 1);
    await ask(await stack.create({ template: 'kept' }), 1);
  });
});
