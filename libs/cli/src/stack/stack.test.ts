import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { afterEach, beforeEach, expect, it, vi } from 'vitest';
import { backoffMs } from './child';
import { Home } from './home';
import { identify, isAlive } from './process-identity';
import { readRun } from './run-record';
import { Stack } from './stack';

let home;
let stack;
beforeEach(() => {
  home = new Home(fs.mkdtempSync(`${tmpdir()}/offshoot-stack-`));
  home.prepare();
});
afterEach(async () => {
  await stack?.stop();
  fs.rmSync(home.dir, { recursive: true });
});

/** A process that runs `start`, says that it is ready, and on SIGTERM notes its name. */
function fakeService(name, stage, { start = '', stop = 'process.exit()' } = {}) {
  const code = `const fatal = (msg, code) => (console.log(JSON.stringify({ level: 'fatal', msg })), process.exit(code));
    ${start};
    process.on('SIGTERM', () => { fs.appendFileSync('stops', '${name} '); ${stop} });
    setInterval(() => {}, 1000);
    process.send({ ready: true, url: 'fake' });`;
  const launch = { command: process.execPath, args: ['-e', code], cwd: home.dir, env: {} };
  return { name, stage, prepare: () => launch };
}

async function start(...parts) {
  stack = new Stack(home, parts, () => {});
  await stack.start(new AbortController().signal);
  stack.markRunning();
  return stack.children;
}

const stops = () => fs.readFileSync(home.path('stops'), 'utf8').trim();

it('stops stage by stage, and reports a drain that failed', async () => {
  const children = await start(
    fakeService('server', 'servers'),
    fakeService('node', 'nodes', { stop: 'fatal("2 are lost", 1)' }),
    fakeService('service', 'services'),
    fakeService('gateway', 'gateway'),
  );
  const identities = children.map(({ identity }) => identity);
  expect(await stack.stop()).toEqual(['node: 2 are lost']);
  expect(stops()).toBe('gateway node service server');
  expect(identities.filter(isAlive)).toEqual([]);
  expect(readRun(home)).toMatchObject({ phase: 'stopped', problems: ['node: 2 are lost'] });
});

it('restarts a crashed process at once, then more slowly', async () => {
  const [child] = await start(fakeService('a', 'services'));
  const { pid } = child.identity;
  process.kill(pid, 'SIGKILL');
  await vi.waitFor(
    () => {
      const [{ state, identity }] = readRun(home).processes;
      expect([state, identity.pid === pid]).toEqual(['ready', false]);
    },
    { timeout: 50_000 },
  );
  expect([1, 2, 3, 50].map(backoffMs)).toEqual([0, 250, 500, 10_000]);
});

it.each([
  [78, 1],
  [1, 3],
])('gives a start up after exit code %i, %i times, with the message', async (code, tries) => {
  const failing = { start: `fs.appendFileSync('tries', 'x'); fatal('no way', ${code})` };
  await expect(start(fakeService('a', 'services', failing))).rejects.toThrow(
    `a exited with code ${code}: no way`,
  );
  expect(fs.readFileSync(home.path('tries'), 'utf8')).toHaveLength(tries);
});

it('starts a node once more if it was killed in the stop, so that it clears up', async () => {
  const stop = `fs.readFileSync('stops').length < 6 ? process.kill(process.pid, 9) : process.exit()`;
  await start(fakeService('node', 'nodes', { stop }));
  expect(await stack.stop()).toEqual(['node: was ended by SIGKILL while it stopped']);
  expect(stops()).toBe('node node');
});

it('kills a process that outstays its deadline, with its children', async () => {
  const spawning = `fs.writeFileSync('pid', '' + child_process.spawn('/bin/sleep', ['600']).pid)`;
  const [child] = await start(fakeService('a', 'services', { start: spawning, stop: '' }));
  const all = [child.identity, identify(Number(fs.readFileSync(home.path('pid'), 'utf8')))];
  expect(await child.stop(50)).toEqual([expect.stringContaining('was killed')]);
  expect(all.filter(isAlive)).toEqual([]);
});
