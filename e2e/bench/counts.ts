// `npm run bench:counts`: what a node does between a request and its reply. Counts hold on any machine.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { nodeResources, startStack, TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import { Command } from 'commander';
import { poolMetric } from '../pool-metric';
import { isolate, networking } from './isolate';
import { quiet, uploaded } from './measure';
import { dirtySandbox } from './starts';

const DETACH_MS = 5000 * TIMEOUT_SCALE;
const CALLS =
  'write,writev,pwrite64,sendto,sendmsg,fsync,fdatasync,execve,mount,move_mount,fsmount';
const COUNTED = {
  'VMM calls': /"(PUT|PATCH|GET) \/|\{\\"execute\\"/,
  'blockd calls': /\\"op\\":\\"(?!ping)\w+\\",\\"args\\"/,
  'guest calls': /\{\\"session\\":\\"\w+\\",\\"id\\":\d+,\\"op\\"/,
  'fsyncs of storage': /^f(data)?sync\(\d+<[^>]*\/nodes\/node-1\/(?!run\/)/,
  // Of its drives, and of Firecracker's files, which are in memory.
  'fsyncs in the jail': /^f(data)?sync\((?!\d+<[^>]*\/nodes\/node-1\/(?!run\/))/,
  programs: /^execve\(.* = 0$/,
  mounts: /^(move_mount|fsmount|mount)\(/,
};
const COPIED = {
  'written to files': /^p?write(?:64|v)?\(\d+<\/(?!dev\/|proc\/|.*\/log>).* = (\d+)$/,
  'served to VMMs': /^p?write(?:64)?\(\d+<\/dev\/(?:fuse|ublkc).* = (\d+)$/,
};

const { list } = new Command('npm run bench:counts --')
  .option('--list', 'also print each call that is counted, with its time')
  .parse()
  .opts<{ list?: true }>();

await isolate();
const stack = await startStack({
  env: { ...networking, OFFSHOOT_WARM_POOL_SIZE: '0', OFFSHOOT_SAMPLE_MS: '3600000' },
});
const { client } = stack;

/** Traces vm-host, blockd and every VMM during `work`, and prints what they did. */
async function count<T>(name: string, work: () => Promise<T>): Promise<T> {
  await uploaded({ stack });
  await quiet();
  const { pid } = await stack.ready('vm-host-1');
  const { vmmPids, blockdPids } = nodeResources(join(stack.home, 'nodes/node-1'), pid);
  const pids = [pid, ...blockdPids, ...vmmPids];
  const prefix = join(stack.home, 'traced');
  const words = ['-qq', '-ff', '-ttt', '-y', '-s160', `-etrace=${CALLS}`, `-o${prefix}`];
  // blockd has a tracer of its own: one that reads a VMM's memory may wait for blockd to supply it.
  const tracers = [blockdPids, [pid, ...vmmPids]].map((group) =>
    spawn('strace', [...words, ...group.map((each) => `-p${each}`)], { stdio: 'inherit' }),
  );
  const ended = Promise.all(tracers.map((tracer) => once(tracer, 'exit')));
  const isTraced = (each: number) =>
    !/TracerPid:\s+0/.test(readFileSync(`/proc/${each}/status`, 'utf8'));
  await waitFor(() => pids.every(isTraced));
  const builtTaken = () => poolMetric(stack, 'takes_total', 'built');
  const takenBefore = await builtTaken();
  const beganMs = Date.now();
  const result = await work();
  const endedMs = Date.now();
  for (const tracer of tracers) tracer.kill('SIGINT');
  // Letting go of a VMM that is just ending can hang a tracer.
  const late = setTimeout(() => tracers.forEach((tracer) => tracer.kill('SIGKILL')), DETACH_MS);
  await ended;
  clearTimeout(late);

  const timed = readdirSync(stack.home)
    .filter((file) => file.startsWith('traced.'))
    .flatMap((file) => {
      const lines = readFileSync(join(stack.home, file), 'utf8').split('\n');
      rmSync(join(stack.home, file));
      const isDuring = (ms: number) => ms >= beganMs && ms <= endedMs;
      return lines
        .map((line) => ({ atMs: 1000 * Number.parseFloat(line), call: line.replace(/^\S+ /, '') }))
        .filter(({ atMs }) => isDuring(atMs));
    })
    .sort((a, b) => a.atMs - b.atMs);
  const isCounted = (call: string) => Object.values(COUNTED).some((it) => it.test(call));
  for (const { atMs, call } of list ? timed.filter((it) => isCounted(it.call)) : []) {
    console.log(`${(atMs - beganMs).toFixed(1).padStart(9)} ms  ${call}`);
  }
  const calls = timed.map(({ call }) => call);
  const counts = Object.entries(COUNTED).map(
    ([what, pattern]) => `${calls.filter((it) => pattern.test(it)).length} ${what}`,
  );
  const copies = Object.entries(COPIED).map(([what, pattern]) => {
    const bytes = calls.reduce((sum, call) => sum + Number(pattern.exec(call)?.[1] ?? 0), 0);
    return `${Math.round(bytes / 1024)} KiB ${what}`;
  });
  const built = (await builtTaken()) > takenBefore ? ', on a built machine' : '';
  console.log(`${name}${built}: ${[...counts, ...copies].join(', ')}`);
  return result;
}

try {
  const [node] = (await client.call('node.list', {})).nodes;
  console.log(
    `${node?.vmm.name} ${node?.vmm.version} on ${node?.vmm.accelerator} with ${node?.frontEnd}`,
  );
  await client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
  // The first round finds only empty VMMs. It and the second show the pool what to build.
  for (const round of [1, 2, 3]) {
    const step = <T>(name: string, work: () => Promise<T>) =>
      round === 2 ? work() : count(name, work);
    if (round === 3) await waitFor(async () => (await poolMetric(stack, 'ready', 'built')) >= 4);
    const id = await step('create', () => stack.create({ timeoutMs: null }));
    await dirtySandbox({ stack }, id);
    await step('pause', () => client.call('sandbox.pause', { id }));
    await client.call('sandbox.pause', { id, durable: true });
    await step('resume', () => client.call('sandbox.resume', { id }));
    await dirtySandbox({ stack }, id);
    await step('fork', () => client.call('sandbox.fork', { id }));
    if (round === 2) await stack.create();
    await stack.deleteAll();
  }
} finally {
  await stack.stop();
}
