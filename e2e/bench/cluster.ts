import { readdirSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import type { Sandbox } from '@offshoot/contracts';
import type { Stack, TraceCollector } from '@offshoot/testing';
import type { FarStore } from './far-store';
import { compare, median, quiet, timed, type Row } from './measure';
import { Profile } from './profile';
import { dirtySandbox } from './starts';

const MOST_ROUNDS = 5;
const NODES = ['node-1', 'node-2'];
const STEPS = ['vm-host.start', 'expose layers', 'restore guest', 'guest hello'];
/** What a guest writes between two pauses: this much to memory, and as much to its disk. */
const DIRTY_MIB = 32;

export interface ClusterBench {
  /** Two nodes, on the simulated store. */
  stack: Stack;
  far: FarStore;
  traces: TraceCollector;
  rounds: number;
}

const mib = (bytes: number) => bytes / 2 ** 20;

async function storedPause({ stack }: ClusterBench): Promise<Sandbox> {
  await stack.deleteAll();
  const id = await stack.create();
  await dirtySandbox({ stack }, id);
  await stack.sh(id, 'head -c 1M /dev/urandom >~/file && sync');
  return stack.client.call('sandbox.pause', { id, durable: true });
}

export async function resumeRemote(bench: ClusterBench): Promise<Row> {
  const { stack, far, traces, rounds } = bench;
  const [remote, local] = [new Profile(traces), new Profile(traces)];
  const counts: { bytes: number; all: number; serial: number }[] = [];
  const resume = async (id: string, nodeId: string | undefined, profile: Profile) => {
    const { ms } = await timed(async () => {
      far.resetCounts();
      await stack.client.call('sandbox.resume', { id, nodeId }, profile.next());
      await stack.sh(id, 'true');
    });
    const count = { bytes: far.sentBytes(), ...far.requests() };
    await profile.latest('vm-host.start');
    return { ms, count };
  };
  const ours = async () => {
    const { id, nodeId: origin } = await storedPause(bench);
    const other = NODES.find((each) => each !== origin);
    await stack.down();
    for (const dir of [`nodes/${other}`, 'image-cache']) {
      rmSync(join(stack.home, dir), { recursive: true });
    }
    await stack.up(NODES.length);
    await quiet();
    const { ms, count } = await resume(id, other, remote);
    counts.push(count);
    return ms;
  };
  const baseline = async () => {
    // The first round after a restart would meet cold processes, and so flatter the ratio.
    await stack.client.call('sandbox.resume', { id: (await storedPause(bench)).id });
    const { id, nodeId } = await storedPause(bench);
    return (await resume(id, nodeId, local)).ms;
  };
  const row = await compare(Math.min(rounds, MOST_ROUNDS), ours, baseline, { cold: true });
  const typical = (what: 'bytes' | 'all' | 'serial') => median(counts.map((each) => each[what]));
  const notes = [
    `the store sent ${mib(typical('bytes')).toFixed(1)} MiB, for ${typical('all')} requests in ${typical('serial')} serial round trips`,
    `value's ${remote.describe(['find snapshot', ...STEPS])}`,
    `baseline's ${local.describe(STEPS)}`,
  ];
  return { ...row, notes: [...row.notes, ...notes] };
}

/** Each object's size, by its path and the time of its writing. */
function objects({ home }: Stack): Map<string, number> {
  const root = join(home, 'store');
  const found = new Map<string, number>();
  for (const name of readdirSync(root, { recursive: true, encoding: 'utf8' })) {
    const stats = statSync(join(root, name), { throwIfNoEntry: false });
    if (stats?.isFile()) found.set(`${name} ${stats.mtimeMs}`, stats.size);
  }
  return found;
}

export async function uploadBytes({ stack }: ClusterBench): Promise<Row> {
  await stack.deleteAll();
  const id = await stack.create();
  const dirtyAndPause = async (name: string) => {
    const dd = `dd if=/dev/urandom bs=1M count=${DIRTY_MIB} iflag=fullblock status=none`;
    await stack.sh(id, `${dd} of=/dev/shm/${name} && ${dd} of=$HOME/${name} oflag=direct && sync`);
    const before = objects(stack);
    await stack.client.call('sandbox.pause', { id, durable: true });
    const added = [...objects(stack)].filter(([object]) => !before.has(object));
    return { count: added.length, mib: mib(added.reduce((sum, [, size]) => sum + size, 0)) };
  };
  const first = await dirtyAndPause('first');
  await stack.client.call('sandbox.resume', { id });
  const second = await dirtyAndPause('second');
  const notes = [
    `the second pause stored ${second.count} objects; the first, after as much work, ${first.mib.toFixed(1)} MiB`,
  ];
  return { value: second.mib, baseline: 2 * DIRTY_MIB, unit: 'MiB', notes };
}
