// Drives bin/offshoot.js as a user would, on real VMs.
import { execFile, spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { createConnection } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { buffer, text } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { processTree, startStack, waitFor } from '@offshoot/testing';
import { connect as connectNats } from 'nats';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';

const CLI = join(checkoutRoot(), 'bin/offshoot.js');
const dir = fs.mkdtempSync(join(tmpdir(), 'offshoot-cli-'));
const otherHome = join(dir, `it's a "home" $x`, 'long'.repeat(40));
let stack;
let id;

/** Starts a program whose stdin stays open until the test ends it. */
function launch(argv, env = {}) {
  const child = spawn(argv[0], argv.slice(1), { cwd: dir, env: { ...stack.env, ...env } });
  const seen = { stdout: '', stderr: '' };
  const chunks = [];
  child.stdin.on('error', () => undefined);
  child.stdout.on('data', (chunk) => chunks.push(chunk) && (seen.stdout += chunk));
  child.stderr.on('data', (chunk) => (seen.stderr += chunk));
  const done = once(child, 'close').then(([code]) => ({
    code,
    ...seen,
    bytes: Buffer.concat(chunks),
  }));
  const says = (pattern) =>
    waitFor(() => expect(seen.stdout + seen.stderr).toMatch(pattern)).then(() => seen.stdout);
  return { child, done, says };
}

const start = (...words) => launch([CLI, ...words]);
const cli = (...words) => start(...words).done;

async function succeeded(result) {
  expect(result.code, result.stderr).toBe(0);
  return result.stdout.trim();
}
const out = async (...words) => succeeded(await cli(...words));
const json = async (...words) => JSON.parse(await out(...words, '--json'));
/** Runs shell text on the host, with `offshoot` as a command. */
const bash = (script, env = {}) =>
  launch(['bash', '-ec', `offshoot() { "$CLI" "$@"; }; ${script}`], { CLI, ID: id, ...env }).done;
const failure = (code, pattern) => ({ code, stdout: '', stderr: expect.stringMatching(pattern) });
const stateOf = async (id) => (await stack.client.call('sandbox.get', { id })).state;

function isAlive(pid) {
  try {
    return !/\) Z /.test(fs.readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}

async function everyPid() {
  const pids = (await stack.processes()).map(({ pid }) => pid).filter(Boolean);
  return [...pids, ...pids.flatMap((pid) => processTree(pid)).map(({ pid }) => pid)];
}

beforeAll(async () => {
  stack = await startStack({ booted: true });
  id = await out('create', 'base', '--label', 'note=\x1b[2Jx', '--env', 'FROM=create');
});

afterAll(async () => {
  await bash('offshoot down', { OFFSHOOT_HOME: otherHome });
  await stack?.stop();
  fs.rmSync(dir, { recursive: true, force: true });
});

describe('exec', () => {
  it('passes words, settings, both streams and the exit code, with stdin left open', async () => {
    const script = 'echo "$1|$FROM|$A|$(id -un)|$PWD"; echo err >&2; exit 3';
    const flags = ['--user', 'root', '--cwd', '/tmp', '--env', 'A=b=c'];
    expect(
      await cli('exec', id, ...flags, '--', 'sh', '-c', script, '-', '$x --json'),
    ).toMatchObject({ code: 3, stdout: '$x --json|create|b=c|root|/tmp\n', stderr: 'err\n' });
  });

  it('carries more bytes than the guest buffers, across a pause', async () => {
    const data = randomBytes(6 * 2 ** 20);
    const cat = start('exec', id, '--', 'cat');
    cat.child.stdin.write(data.subarray(0, 1000));
    await once(cat.child.stdout, 'data');
    await out('pause', id);
    cat.child.stdin.end(data.subarray(1000));
    await out('resume', id);
    const { code, bytes } = await cat.done;
    expect([code, bytes.equals(data)]).toEqual([0, true]);
  });

  it('tells signals, timeouts and its own failures from exit codes', async () => {
    const results = await Promise.all([
      cli('exec', id, '--', 'sh', '-c', 'kill -TERM $$'),
      cli('exec', id, '--timeout', '0.2', '--', 'sleep', '600'),
      cli('exec', 'nope', '--', 'true'),
      cli('exec', id, '--timeout', 'soon', '--', 'true'),
      cli('exec', id, 'echo', '--json'),
      bash('OFFSHOOT_API_KEY=wrong offshoot exec $ID -- true'),
      bash('offshoot exec $ID -- echo full >/dev/full'),
    ]);
    expect(results).toMatchObject([
      failure(143, /^$/),
      failure(124, /timed out/),
      failure(125, /not_found/),
      failure(125, /number of seconds/),
      failure(125, /put -- before/),
      failure(125, /unauthenticated/),
      failure(125, /ENOSPC/),
    ]);
  });

  it('prints the exec result with --json', async () => {
    const { code, stdout } = await bash(
      'echo hi | offshoot exec $ID --json -- sh -c "cat; exit 2"',
    );
    const direct = await stack.exec(id, 'echo hi; exit 2');
    const varying = { commandId: expect.any(String), durationMs: expect.any(Number) };
    expect([code, JSON.parse(stdout)]).toEqual([2, { ...direct, ...varying }]);
  });

  it('forwards Ctrl-C, and ends a command whose reader has gone', async () => {
    const trap = 'trap "echo caught; exit 7" INT; echo ready; while :; do sleep 1; done';
    const trapping = start('exec', id, '--', 'sh', '-c', trap);
    await trapping.says('ready');
    trapping.child.kill('SIGINT');
    expect(await trapping.done).toMatchObject({ code: 7, stdout: 'ready\ncaught\n' });

    const head = await bash('offshoot exec $ID -- yes | head -1; echo ${PIPESTATUS[0]}');
    expect(head).toMatchObject({ stdout: 'y\n141\n', stderr: '' });
    const { commands } = await stack.client.call('command.list', { id });
    expect(commands.filter(({ exit }) => !exit)).toEqual([]);
  });

  it('keeps a named shell, and detaches for logs and kill', async () => {
    await out('exec', id, '--shell', 's', '--', 'cd', '/etc');
    expect(await out('exec', id, '--shell', 's', '--', 'pwd')).toBe('/etc');

    const command = await out('exec', id, '--detach', '--', 'sh', '-c', 'echo up; exec sleep 600');
    const following = start('logs', id, command, '--follow');
    await following.says('up');
    expect(await out('logs', id, command)).toBe('up');
    await out('kill', id, command, '--signal', 'hup');
    expect(await following.done).toMatchObject({ code: 129, stdout: 'up\n' });
  });
});

describe('shell', () => {
  it('is a login shell that reads piped input', async () => {
    const piped = await bash(
      `echo 'shopt -q login_shell && echo login; exit 4' | offshoot shell $ID`,
    );
    expect(piped).toMatchObject({ code: 4, stdout: 'login\n' });
  });

  it('gives a terminal its size, resizes and Ctrl-C, and restores its mode', async () => {
    const user = `
import os, pty, subprocess, sys, termios, fcntl, struct
ours, theirs = pty.openpty()
resize = lambda rows, cols: fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack('4H', rows, cols, 0, 0))
def type_until(keys, wanted):
    os.write(ours, keys)
    seen = b''
    while wanted not in seen: seen += os.read(ours, 4096)
resize(31, 101)
before = termios.tcgetattr(ours)
shell = subprocess.Popen(['setsid', '-c', *sys.argv[1:]], stdin=theirs, stdout=theirs, stderr=theirs)
type_until(b'', b'$ ')
assert not termios.tcgetattr(ours)[3] & (termios.ECHO | termios.ISIG)
type_until(b'stty size\\r', b'31 101')
resize(42, 122)
type_until(b'until [ "$(stty size)" != "31 101" ]; do :; done; stty size\\r', b'42 122')
type_until(b'sh -c "echo sleep\\\\ing; exec cat"\\r', b'sleeping')
type_until(b'\\x03', b'$ ')
os.write(ours, b'exit\\r')
print(shell.wait(), termios.tcgetattr(ours) == before)`;
    const argv = ['-c', user, CLI, 'shell', id];
    const { stdout } = await promisify(execFile)('python3', argv, { env: stack.env });
    expect(stdout).toBe('130 True\n');
  });
});

describe('cp and forward', () => {
  it('copies a folder there and back, with modes and links', async () => {
    fs.writeFileSync(join(dir, 'big'), randomBytes(3 * 2 ** 20));
    const listing = await bash(`
      mkdir -p 'a:tree/sub dir/empty' back; mv big 'a:tree/sub dir'; cd a:tree
      echo 'echo ran' >run; chmod 750 run; chmod 705 'sub dir'; touch 'é & #?'; ln -s /etc/passwd link
      cd ..
      offshoot cp ./a:tree $ID:/tmp
      offshoot cp ./a:tree/. $ID:/tmp/a:tree
      offshoot cp $ID:/tmp/a:tree back
      diff -r --no-dereference a:tree back/a:tree
      diff <(cd a:tree; find -printf '%p %m %l\\n' | sort) <(cd back/a:tree; find -printf '%p %m %l\\n' | sort)`);
    await succeeded(listing);
    expect(await stack.sh(id, '/tmp/a:tree/run; stat -c %U /tmp/a:tree')).toBe('ran\nuser');
  });

  it('copies through stdin and stdout, and says what is missing', async () => {
    const through = await bash(`printf 'a\\0\\377' | offshoot cp - $ID:raw; offshoot cp $ID:raw -`);
    expect([...through.bytes]).toEqual([97, 0, 255]);
    expect(
      await Promise.all([
        cli('cp', `${id}:/none`, '.'),
        cli('cp', 'nope:/', '.'),
        cli('cp', 'a', 'b'),
      ]),
    ).toMatchObject([failure(1, /no \/none/), failure(1, /not_found/), failure(1, /ID:PATH/)]);
  });

  it('forwards a port, with each direction closing by itself', async () => {
    const reverser = `import socket
server = socket.create_server(("127.0.0.1", 7000)); print(flush=True)
peer = server.accept()[0]; peer.sendall(peer.makefile("rb").read()[::-1])`;
    const server = start('exec', id, '--', 'python3', '-c', reverser);
    const forward = start('forward', id, '0:7000');
    const [host, port] = (await forward.says(/:\d+\n/)).trim().split(':');
    await server.says('\n');
    const data = randomBytes(300_000);
    const reply = await buffer(createConnection({ host, port: Number(port) }).end(data));
    expect([host, reply.reverse().equals(data)]).toEqual(['127.0.0.1', true]);
    await server.done;
    await expect(text(createConnection({ host, port: Number(port) }))).rejects.toThrow(
      'ECONNRESET',
    );
    forward.child.kill('SIGINT');
    expect((await forward.done).code).toBe(0);
  });
});

describe('sandboxes', () => {
  it('lists and inspects, with no escape reaching the terminal', async () => {
    expect(await json('inspect', id)).toMatchObject({ id, state: 'running', nodeId: 'node-1' });
    expect(await json('ls', '--state', 'running')).toMatchObject([{ id }]);
    expect(await json('ls', '--label', 'note=other')).toEqual([]);
    for (const shown of [await out('ls'), await out('inspect', id)]) {
      expect(shown).toContain('note=\\u001b[2Jx');
    }
    const { pid } = await stack.ready('vm-host-1');
    expect(await json('node', 'ls')).toMatchObject([{ id: 'node-1', pid }]);
    expect((await json('usage', '--sandbox', id)).runningSeconds).toBeGreaterThan(0);
  });

  it('forks, snapshots, times out and removes', async () => {
    await stack.sh(id, 'echo kept >mark');
    const forks = (await out('fork', id, '--count', '2')).split('\n');
    const snapshot = await out('snapshot', id, '--name', 'saved');
    expect(await json('template', 'ls')).toContainEqual(expect.objectContaining({ id: snapshot }));
    const copy = await json('create', 'saved', '--timeout', 'none');
    expect(copy.deadline).toBeNull();
    for (const each of [...forks, copy.id]) expect(await stack.sh(each, 'cat mark')).toBe('kept');
    await out('template', 'rm', 'saved');
    expect(await out('template', 'ls')).not.toContain('saved');

    await out('timeout', copy.id, '0.1', '--on-timeout', 'delete');
    expect(await cli('rm', forks[0], 'nope', forks[1])).toMatchObject(failure(1, /nope/));
    await waitFor(async () => expect(await out('ls', '--quiet')).toBe(id));
  });

  it('passes on policies and placement, and keeps the only node in use', async () => {
    const policies = ['--on-lost', 'recover', '--checkpoint-every', '600', '--queue', '60'];
    const [child] = await json('fork', id, '--spread', ...policies);
    expect(child).toMatchObject({ onLost: 'recover', checkpointEveryMs: 600_000 });
    const saved = await json('checkpoint', child.id, '--durable');
    expect(saved).toMatchObject({ state: 'running', durability: 'store' });
    const paused = await json('pause', child.id, '--durable');
    expect(paused.stored.snapshotId).toBe(paused.snapshotId);
    expect(
      await Promise.all([
        cli('resume', child.id, '--node', 'node-9'),
        cli('node', 'drain', 'node-1'),
        cli('node', 'rm', 'node-1'),
        cli('run', 'base', '--on-lost', 'recover', '--', 'true'),
      ]),
    ).toMatchObject([
      failure(1, /no node "node-9"/),
      failure(1, /no other ready node/),
      failure(1, /drain and stop it first/),
      failure(125, /unknown option/),
    ]);
    await out('rm', child.id);
  });

  it('refuses the steps of a sandbox that keeps no history', async () => {
    const results = await Promise.all([
      cli('rewind', id, '--step', '0'),
      cli('fork', id, '--step', '1'),
    ]);
    expect(results).toMatchObject(Array(2).fill(failure(1, /keeps no history/)));
    expect(await stateOf(id)).toBe('running');
  });

  it('deletes the sandbox of a run after Ctrl-C, and leaves it a short timeout', async () => {
    const run = start('run', 'base', '--label', 'a=run', '--', 'sh', '-c', 'echo in; exec cat');
    await run.says('in');
    const [sandbox] = await json('ls', '--label', 'a=run');
    expect(sandbox.onTimeout).toBe('delete');
    const extended = async () => (await json('inspect', sandbox.id)).deadline > sandbox.deadline;
    await waitFor(extended);
    run.child.kill('SIGINT');
    expect((await run.done).code).toBe(130);
    expect(await out('ls', '--quiet')).toBe(id);
  });

  it('deletes what a create was starting when Ctrl-C came', async () => {
    // No guest of this size has booted, so the start takes seconds.
    const create = start('create', 'base', '--memory', '128', '--label', 'a=cut');
    const list = () => stack.client.call('sandbox.list', { labels: { a: 'cut' } });
    await waitFor(async () => (await list()).sandboxes.length > 0);
    create.child.kill('SIGINT');
    expect(await create.done).toMatchObject(failure(130, /waiting to delete/));
    expect(await out('ls', '--quiet')).toBe(id);
  });

  it('takes the start of an id, which bash completes', async () => {
    const prefix = id.slice(0, 4);
    expect(await out('exec', prefix.toUpperCase(), '--', 'hostname')).toBe(id);
    const complete = `source <(offshoot completion bash); COMP_LINE="offshoot pause ${prefix}"
      COMP_POINT=\${#COMP_LINE}; _offshoot; echo "\${COMPREPLY[@]}"`;
    expect(await succeeded(await bash(complete))).toBe(id);
  });

  it('says what to do after an error', async () => {
    expect(await Promise.all([cli('create', 'bsae'), cli('puase', id)])).toMatchObject([
      failure(1, /did you mean base\?/),
      failure(1, /did you mean pause\?/i),
    ]);
  });

  it('reports a command that ran out of memory', async () => {
    expect(await cli('run', 'base', '--', 'tail', '/dev/zero')).toMatchObject(
      failure(137, /out of memory/),
    );
  });
});

describe('the stack', () => {
  const sleeperPid = async () => stack.sh(id, 'pgrep -f "^sleep 86400"');

  it('is up once, explains the machine, and keeps its secrets', async () => {
    const [again, more, doctor] = await Promise.all([
      cli('up'),
      cli('up', '--nodes', '2'),
      json('doctor'),
    ]);
    expect([again, more]).toMatchObject([failure(0, /already up/), failure(1, /--nodes 1/)]);
    const [node] = (await stack.client.call('node.list', {})).nodes;
    expect(again.stderr).toContain(node.reason);
    expect(doctor).toMatchObject({ ok: true, selection: { vmm: node.vmm.name } });
    const unusable = await bash('OFFSHOOT_VMM=qemu OFFSHOOT_FRONT_END=ublk offshoot doctor');
    expect(unusable).toMatchObject({ code: 1, stdout: expect.stringMatching(/No sandbox/) });

    const exported = await bash('eval "$(offshoot env)"; OFFSHOOT_HOME=none offshoot ls --quiet');
    expect(await succeeded(exported)).toBe(id);
    const files = ['', 'stack.json', 'nats/server.conf', 'redis/server.conf'];
    const modes = files.map((name) => fs.statSync(join(stack.home, name)).mode & 0o777);
    expect(modes).toEqual([0o700, 0o600, 0o600, 0o600]);
    for (const { pid } of await stack.processes()) {
      expect(fs.readFileSync(`/proc/${pid}/cmdline`, 'utf8')).not.toMatch(/[0-9a-f]{40}/);
    }
  });

  it('keeps the client user of NATS to the public subjects', async () => {
    const { OFFSHOOT_NATS_URL: servers, OFFSHOOT_NATS_INBOX: inboxPrefix } = stack.variables;
    const { OFFSHOOT_NATS_USER: user, OFFSHOOT_NATS_PASSWORD: pass } = stack.variables;
    await expect(connectNats({ servers })).rejects.toThrow(/Authorization/i);
    const nats = await connectNats({ servers, user, pass, inboxPrefix });
    for (const subject of ['_offshoot.scheduler.heartbeat', '$JS.API.INFO']) {
      await expect(nats.request(subject, '{}', { timeout: 60_000 })).rejects.toThrow(/Permissions/);
    }
    for (const subject of ['>', '_INBOX.>', 'offshoot.v1.>', 'offshoot.events.v1.>']) {
      const closed = new Promise((callback) => nats.subscribe(subject, { callback }));
      expect(String(await closed)).toMatch(/Permissions/);
    }
    await nats.close();
  });

  it('brings killed processes back, under a command and a NATS call that go on', async () => {
    const cat = start('exec', id, '--', 'cat');
    cat.child.stdin.write('before ');
    await cat.says('before');
    const patient = await stack.connect('nats', 600_000);
    const script = 'echo x >>ran; until [ -e go ]; do sleep 0.2; done; cat ran';
    const call = patient.call('sandbox.exec', { id, script });
    await waitFor(() => stack.sh(id, 'cat ran'));
    for (const name of ['gateway', 'redis', 'nats']) {
      const { url } = await stack.ready(name);
      await stack.restart(name);
      expect((await stack.ready(name)).url).toBe(url);
    }
    cat.child.stdin.end('after');
    expect(await cat.done).toMatchObject({ code: 0, stdout: 'before after' });
    await patient.call('file.write', { id, path: 'go', data: '' });
    expect((await call).stdout).toBe('x\n');
    await patient.close();
  });

  it('keeps a sandbox and its settings across down, a foreground up and Ctrl-C', async () => {
    await out('exec', id, '--detach', '--', 'sleep', '86400');
    const [sleeper, pids] = [await sleeperPid(), await everyPid()];
    await stack.down();
    expect(pids.filter(isAlive)).toEqual([]);
    expect(await Promise.all([cli('down'), cli('ls'), json('status')])).toMatchObject([
      failure(0, /no stack is up/),
      failure(1, /no stack is up/),
      [],
    ]);

    const foreground = launch([CLI, 'up'], stack.variables);
    await foreground.says('the stack is up');
    expect(await json('env')).toEqual(stack.variables);
    expect(await cli('exec', id, '--', 'true')).toMatchObject(failure(125, /wrong_state/));
    await out('resume', id);
    foreground.child.kill('SIGINT');
    expect((await foreground.done).code).toBe(0);

    await stack.up();
    await out('resume', id);
    expect(await sleeperPid()).toBe(sleeper);
  });

  it('pauses sandboxes even when the supervisor and NATS were killed', async () => {
    const [sleeper, pids] = [await sleeperPid(), await everyPid()];
    const processes = await stack.processes();
    for (const name of ['supervisor', 'nats']) {
      process.kill(processes.find((each) => each.name === name).pid, 'SIGKILL');
    }
    await stack.down();
    expect(pids.filter(isAlive)).toEqual([]);
    await stack.up();
    await out('resume', id);
    expect(await sleeperPid()).toBe(sleeper);
  });

  it('leaves no VM behind when a node is killed, and pauses its sandbox all the same', async () => {
    const [sleeper, pids] = [await sleeperPid(), await everyPid()];
    process.kill((await stack.ready('vm-host-1')).pid, 'SIGKILL');
    await stack.down();
    expect(pids.filter(isAlive)).toEqual([]);
    await stack.up();
    await out('resume', id);
    expect(await sleeperPid()).toBe(sleeper);
  });

  it('starts one stack in another home for simultaneous commands, beside this one', async () => {
    const other = (script) => bash(script, { OFFSHOOT_HOME: otherHome });
    expect(await other('OFFSHOOT_VMM=none offshoot up -d')).toMatchObject(
      failure(1, /OFFSHOOT_VMM/),
    );
    const results = await Promise.all([
      other('offshoot up --detach'),
      other('echo hi | offshoot run base -- cat'),
    ]);
    expect(await Promise.all(results.map(succeeded))).toEqual(['', 'hi']);
    expect(results.filter(({ stderr }) => stderr.includes('starting the stack'))).toHaveLength(1);
    expect(await succeeded(await other('offshoot ls --json; offshoot down'))).toBe('[]');
    expect(await stateOf(id)).toBe('running');
  });
});
