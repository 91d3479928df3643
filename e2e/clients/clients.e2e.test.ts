import { randomBytes } from 'node:crypto';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { CommandFailure, Offshoot, type SandboxHandle } from '@offshoot/sdk';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { PATIENCE_MS, runExample, startMcp } from './programs';

// The SDK, the MCP server and the examples, on one stack. interpreter.ts has those that run code.
let stack: Stack;
let offshoot: Offshoot;
let sandbox: SandboxHandle;

beforeAll(async () => {
  stack = await startStack({ booted: true });
  offshoot = Offshoot.from(stack.client);
  sandbox = await offshoot.sandbox.create({ template: 'base' });
});
afterAll(() => stack?.stop());

const running = async () => (await sandbox.command.list()).commands.filter(({ exit }) => !exit);

/** Aborts a call once its command runs, and expects that command to be killed. */
async function expectAbortToKill(call: (signal: AbortSignal) => Promise<unknown>) {
  const stop = new AbortController();
  const refused = expect(call(stop.signal)).rejects.toThrow('enough');
  const { commandId } = await waitFor(async () => (await running())[0] ?? false);
  stop.abort(new Error('enough'));
  await refused;
  expect(await sandbox.attach(commandId).wait()).toMatchObject({ signal: 'SIGKILL' });
}

describe('the SDK', () => {
  test('runs commands, and an abort kills one', async () => {
    const stdin = Buffer.from('from stdin');
    expect(await sandbox.exec(['cat'], { stdin })).toMatchObject({
      exitCode: 0,
      stdout: 'from stdin',
    });
    const signal = new AbortController().signal;
    const failure = await sandbox
      .exec('echo $A >&2; exit 3', { env: { A: 'bad' }, check: true, signal })
      .catch((error) => error);
    expect(failure).toBeInstanceOf(CommandFailure);
    expect(failure.message).toBe('the command exited with 3: bad');
    await expect(sandbox.exec('true', { cdw: '/' } as never)).rejects.toThrow(
      'unknown field "cdw"',
    );
    await expectAbortToKill((signal) => sandbox.exec(['sleep', '1000'], { signal }));
  });

  test('feeds a command in order, and resizes a terminal', async () => {
    const cat = await sandbox.spawn(['cat'], { stdin: 'a', openStdin: true });
    await Promise.all([cat.write('b'), cat.write('c'), cat.end(Readable.from([Buffer.from('d')]))]);
    expect(await cat.wait()).toMatchObject({ exitCode: 0, stdout: 'abcd' });

    let commandId;
    {
      await using terminal = await sandbox.terminal({ program: ['sh'] });
      commandId = terminal.commandId;
      await terminal.resize({ cols: 91, rows: 17 });
      await terminal.write('stty size\n');
      let seen = '';
      for await (const event of terminal) {
        if (event.type === 'output' && (seen += event.data).includes('17 91')) break;
      }
    }
    expect(await sandbox.attach(commandId).wait()).toMatchObject({ signal: 'SIGKILL' });
  });

  test('handles files, lists them by pages, and watches through a pause', async () => {
    const large = randomBytes(700_000);
    await sandbox.writeFile('work/large', large);
    await sandbox.writeFile('work/é', 'ü', { mode: 0o600 });
    expect((await sandbox.readFile('work/large')).equals(large)).toBe(true);
    expect(
      (await buffer(await sandbox.download('work/large', { offset: 9 }))).equals(large.subarray(9)),
    ).toBe(true);
    await expect(sandbox.readFile('work/large', { maxBytes: 1000 })).rejects.toMatchObject({
      code: 'too_large',
    });
    const names = [];
    for await (const { name } of sandbox.file.list({ path: 'work', limit: 1 })) names.push(name);
    expect(names).toEqual(['large', 'é']);
    const { url } = await sandbox.export('work/é');
    expect(await (await fetch(url)).text()).toBe('ü');

    await using watch = await sandbox.watch('work');
    await sandbox.pause();
    expect(sandbox.info.state).toBe('paused');
    const first = watch[Symbol.asyncIterator]().next();
    await sandbox.resume();
    await sandbox.file.mkdir({ path: 'work/new' });
    expect((await first).value).toMatchObject({
      type: 'create',
      path: expect.stringContaining('new'),
    });
  });

  test('forks over HTTP, deletes the forks at the end of their scope, and tells of both', async () => {
    await using events = await offshoot.events({ project: 'default' });
    await using overHttp = Offshoot.from(await stack.connect('http'));
    await sandbox.writeFile('note', 'inherited');
    let id;
    {
      await using forks = await overHttp.sandbox.attach(sandbox.id).fork();
      id = forks[0].id;
      expect([forks[0].info.parentId, await forks[0].readText('note')]).toEqual([
        sandbox.id,
        'inherited',
      ]);
    }
    const types = new Set();
    for await (const { type, sandbox } of events) {
      if (sandbox.id === id && types.add(type).has('deleted')) break;
    }
    expect([...types]).toEqual(['running', 'deleted']);
    await expect(offshoot.events({ project: 'other' })).rejects.toMatchObject({
      code: 'permission_denied',
    });
    await expect(overHttp.events({ project: 'default' })).rejects.toMatchObject({
      code: 'unsupported',
    });
  });

  test("throws a failed job's error", async () => {
    const upload = await offshoot.upload.send(Buffer.from('this is no image'));
    const { id } = await offshoot.template.pull({ upload });
    await expect(offshoot.job.wait({ id })).rejects.toMatchObject({ code: 'invalid_image' });
    const types = [];
    for await (const { type } of offshoot.job.follow({ id })) types.push(type);
    expect(types.at(-1)).toBe('end');
  });
});

describe('offshoot mcp', () => {
  let mcp: Awaited<ReturnType<typeof startMcp>>;
  const on = (input: object = {}) => ({ sandboxId: sandbox.id, ...input });
  const run = (command: string, more = {}, signal?: AbortSignal) =>
    mcp.call('run_command', on({ command, timeoutMs: PATIENCE_MS, ...more }), signal);

  beforeAll(async () => void (mcp = await startMcp(stack.env)));
  afterAll(() => mcp?.client.close());

  test('creates, forks, pauses, resumes, lists and deletes', async () => {
    const labels = { by: 'mcp' };
    const { sandboxId } = JSON.parse(
      await mcp.ask('create_sandbox', { labels, network: { mode: 'off' } }),
    );
    await mcp.ask('write_file', { sandboxId, path: 'note', content: 'inherited' });
    const [fork] = JSON.parse(await mcp.ask('fork_sandbox', { sandboxId })).sandboxIds;
    await mcp.ask('pause_sandbox', { sandboxId: fork });
    const paused = JSON.parse(await mcp.ask('list_sandboxes', { labels, state: 'paused' }));
    expect(paused).toMatchObject({ sandboxId: fork, parentId: sandboxId });
    const note = { sandboxId: fork, path: 'note' };
    expect(await mcp.call('read_file', note)).toMatchObject({
      isError: true,
      text: expect.stringMatching(/is paused.*\(wrong_state\)/),
    });
    await mcp.ask('resume_sandbox', { sandboxId: fork });
    expect(await mcp.ask('read_file', note)).toBe('inherited');
    await mcp.ask('snapshot_sandbox', { sandboxId, name: 'saved' });
    expect(await mcp.ask('list_templates')).toContain('{"name":"saved","kind":"snapshot"}');
    expect(await mcp.ask('port_url', { sandboxId, port: 80 })).toContain(`80-${sandboxId}`);
    for (const id of [sandboxId, fork]) await mcp.ask('delete_sandbox', { sandboxId: id });
    expect(await mcp.ask('list_sandboxes', { labels })).toBe('There are none.');
  });

  test('gives the start and the end of long output, and a failure as an error', async () => {
    const { isError, text } = await run('seq 100000; echo bad >&2; exit 3');
    expect(isError).toBe(true);
    expect(text).toMatch(
      /^It exited with 3.\nstdout:\n1\n2\n.*\[556127 bytes left out\].*\n100000\n\nstderr:\nbad\n$/s,
    );
    expect(text.length).toBeLessThan(33_000);
    expect((await run('sleep 1000', { timeoutMs: 1 })).text).toContain('ran out of time');
  });

  test('runs a command in the background, and kills one whose call is cancelled', async () => {
    const command = on(
      JSON.parse((await run('echo up; exec sleep 1000', { background: true })).text),
    );
    await waitFor(async () =>
      expect(await mcp.ask('read_command', command)).toMatch(/still running.*stdoutOffset=3 .*up/s),
    );
    await mcp.ask('kill_command', command);
    await waitFor(async () =>
      expect((await mcp.call('read_command', { ...command, stdoutOffset: 3 })).text).toBe(
        'It was ended by SIGTERM.',
      ),
    );
    await expectAbortToKill((signal) => run('sleep 1000', {}, signal));
  });

  test('reads text by whole characters, and pictures as images', async () => {
    const path = 'mcp/text';
    await mcp.ask('write_file', on({ path, content: '€'.repeat(11_000) }));
    expect(await mcp.ask('read_file', on({ path }))).toBe(
      `${'€'.repeat(10_922)}\n[it has 33000 bytes: call again with offset=32766]`,
    );
    expect(await mcp.ask('read_file', on({ path, offset: 32_766 }))).toBe('€'.repeat(78));

    const content = Buffer.from('\x89PNG\r\n\x1a\n and so on', 'latin1').toString('base64');
    await mcp.ask('write_file', on({ path, content, encoding: 'base64' }));
    await mcp.ask('move_file', on({ from: path, to: 'mcp/picture' }));
    const { images } = await mcp.call('read_file', on({ path: 'mcp/picture' }));
    expect(images).toEqual([{ type: 'image', mimeType: 'image/png', data: content }]);
    expect(JSON.parse(await mcp.ask('list_files', on({ path: 'mcp' })))).toEqual({
      path: '/home/user/mcp/picture',
      type: 'file',
      sizeBytes: 18,
    });
    await mcp.ask('remove_file', on({ path: 'mcp', recursive: true }));
    expect(await mcp.ask('list_files', on())).not.toContain('mcp');
  });

  test.each([
    ['run_code', { code: '1' }, 'the template "interpreter" (unsupported)'],
    ['screenshot', {}, 'the template "desktop" (unsupported)'],
    ['read_file', { path: '/bin/sh' }, 'is not UTF-8 text'],
    ['read_file', { path: 'absent' }, '(not_found)'],
    ['write_file', { path: 'a', content: '!', encoding: 'base64' }, 'not valid base64'],
    ['run_command', { command: 'true', timeout: 5 }, 'timeout'],
  ])('says why %s %j fails', async (name, input, why) => {
    expect(await mcp.call(name, on(input))).toMatchObject({
      isError: true,
      text: expect.stringContaining(why),
    });
  });

  test('kills the commands of its calls when its client leaves', async () => {
    await expectAbortToKill(async (signal) => {
      signal.addEventListener('abort', () => void mcp.client.close());
      await run('sleep 1000').catch(() => signal.throwIfAborted());
    });
  });
});

describe('the example', () => {
  beforeAll(() => stack.deleteAll());

  test('of a plain NATS client reads a file in a fork', async () => {
    expect((await runExample(stack, 'nats-client.js')).stdout).toBe(
      'The copy reads: written before the fork\n',
    );
  });

  test('of an approval goes on after the stack restarts', async () => {
    const started = await runExample(stack, 'approval.ts', 'start');
    const [, plan] = /May I (.*)\?/.exec(started.stderr)!;
    await stack.down();
    await stack.up();
    const { stdout } = await runExample(stack, 'approval.ts', 'approve', started.stdout.trim());
    expect(stdout).toContain(`Approved by the operator: ${plan}.`);
    expect((await stack.client.call('sandbox.list', {})).sandboxes).toEqual([]);
  });
});
