// `npm run soak`. docs/benchmarks.md says what it checks.
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { nodeResources, startStack, TIMEOUT_SCALE, type Stack } from '@offshoot/testing';
import { Command } from 'commander';
import { isolate, networking } from '../bench/isolate';
import { quiet } from '../bench/measure';
import { positive } from '../bench/options';
import { Random } from '../chaos/random';
import { Footprint, METRICS_TOKEN } from './footprint';
import { holdings } from './leftovers';
import { Worker } from './worker';

const SAMPLES = 100;
/** A pool forgets its demand in five minutes. */
const REST_MS = 480_000 * TIMEOUT_SCALE;
const REST_POLL_MS = 5000;
/** These keep a day's records of what was done, so they grow by design. */
const STORES = ['redis', 'nats'];

const { operations, seed } = new Command('npm run soak --')
  .option('--operations <N>', 'lifecycle operations', positive(1_000_000), 5000)
  .option('--seed <TEXT>', 'of the choices', '1')
  .parse()
  .opts<{ operations: number; seed: string }>();

async function follow(stack: Stack): Promise<Footprint[]> {
  const { pid } = await stack.ready('vm-host-1');
  const { blockdPids } = nodeResources(join(stack.home, 'nodes/node-1'), pid);
  return [
    ...(await stack.processes()),
    ...blockdPids.map((each) => ({ name: 'blockd', pid: each, url: null })),
  ].flatMap(({ name, pid, url }) =>
    pid === null ? [] : [new Footprint(name, pid, url?.startsWith('http') ? url : undefined)],
  );
}

async function work(stack: Stack, footprints: Footprint[]): Promise<void> {
  const done: Record<string, number> = {};
  const beganMs = performance.now();
  let begun = 0;
  const run = async (worker: Worker) => {
    while (begun < operations) {
      const number = ++begun;
      if (number % Math.ceil(operations / 10) === 0) console.error(`${number} of ${operations}`);
      if (number % Math.ceil(operations / SAMPLES) === 0)
        await Promise.all(footprints.map((it) => it.sample()));
      const name = await worker.step();
      done[name] = (done[name] ?? 0) + 1;
    }
  };
  const workers = Array.from(
    { length: availableParallelism() + 1 },
    (_, index) => new Worker(stack, new Random(seed).split(index)),
  );
  await Promise.all(workers.map(run)).finally(() => (begun = Infinity));
  const counts = Object.entries(done).map(([name, count]) => `${count} ${name}`);
  const seconds = ((performance.now() - beganMs) / 1000).toFixed(0);
  console.log(`${operations} operations in ${seconds} s, and none failed: ${counts.join(', ')}`);
}

async function comesToRest(stack: Stack, before: object): Promise<boolean> {
  await stack.deleteAll();
  console.error('waiting for the pools to shrink, and for collection');
  for (const deadline = performance.now() + REST_MS; ; await sleep(REST_POLL_MS)) {
    // Things go away while they are being counted.
    const after = await holdings(stack).catch(() => undefined);
    const isSame = isDeepStrictEqual(after, before);
    if (!isSame && performance.now() < deadline) continue;
    console.log(`held before: ${JSON.stringify(before)}`);
    console.log(
      isSame ? 'held after: the same' : `held after, with a LEAK: ${JSON.stringify(after)}`,
    );
    return isSame;
  }
}

await isolate();
const collection = { OFFSHOOT_COLLECT_EVERY_MS: '30000', OFFSHOOT_COLLECT_GRACE_MS: '60000' };
const env = { ...networking, ...collection, OFFSHOOT_METRICS_TOKEN: METRICS_TOKEN };
const stack = await startStack({ env });
process.once('SIGINT', () => void stack.stop().finally(() => process.exit(130)));
try {
  await stack.client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
  await quiet();
  const [before, footprints] = [await holdings(stack), await follow(stack)];
  await work(stack, footprints);
  let passed = await comesToRest(stack, before);
  for (const footprint of footprints) {
    const { line, isFlat } = footprint.judge();
    const counts = !STORES.includes(footprint.name);
    console.log(isFlat || !counts ? line : `${line}: it GREW`);
    passed &&= isFlat || !counts;
  }
  process.exitCode = passed ? 0 : 1;
} finally {
  await stack.stop();
}
