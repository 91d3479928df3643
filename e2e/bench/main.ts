// `npm run bench`. docs/benchmarks.md gives the method of each row.
import { writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { join, resolve } from 'node:path';
import type { NodeStatus } from '@offshoot/contracts';
import { networkObstacle } from '@offshoot/network';
import { startStack, startTraceCollector, waitFor, type Stack } from '@offshoot/testing';
import { Command, InvalidArgumentError, Option } from 'commander';
import { captureDisk } from './capture-disk';
import { cloneMemory } from './clone-memory';
import { resumeRemote, uploadBytes } from './cluster';
import { createNetwork } from './create-network';
import { e2bExec } from './e2b-exec';
import { FarStore } from './far-store';
import { Floor } from './floor/floor';
import { historyRestore, historyStep } from './history';
import { debianImage } from './images/debian-image';
import { firstStart, importTime } from './images/first-use';
import { herdBytes, lazyBytes, lazyStart } from './images/lazy';
import { Site } from './images/site';
import { interpreterWarm } from './interpreter-warm';
import type { Row } from './measure';
import { parkedMemory, wake } from './parking';
import { scheduleScale } from './schedule-scale';
import { create, fork, group, resume } from './starts';
import { sharedBoots } from './stored';

const OF_BASE = [
  { name: 'create', atMost: 2, run: create },
  { name: 'resume', atMost: 2, run: resume },
  { name: 'fork-8', atMost: 2, run: fork },
  { name: 'e2b-exec', atMost: 1.15, run: e2bExec },
  { name: 'capture-disk', atMost: 2, run: captureDisk },
  { name: 'clone-memory', atMost: 0.12, run: cloneMemory },
  { name: 'history-step', atMost: 1.3, run: historyStep },
  { name: 'history-restore', atMost: 1.3, run: historyRestore },
  { name: 'group-32', atMost: 1.5, run: group },
  { name: 'wake', atMost: 1.1, run: wake },
  { name: 'parked-memory', atMost: 0.02, run: parkedMemory },
];
/** In this order, each row leaves what the next one needs. */
const OF_IMAGE = [
  { name: 'import', atMost: 2, run: importTime },
  { name: 'first-start', atMost: 1.5, run: firstStart },
  { name: 'lazy-bytes', atMost: 0.2, run: lazyBytes },
  { name: 'lazy-start', atMost: 0.15, run: lazyStart },
  { name: 'herd-bytes', atMost: 1.2, run: herdBytes },
];
const OF_CLUSTER = [
  { name: 'resume-remote', atMost: 3, run: resumeRemote },
  { name: 'upload-bytes', atMost: 1.2, run: uploadBytes },
];
const ON_THEIR_OWN = [
  { name: 'create-network', atMost: 1.1, run: createNetwork, obstacle: networkObstacle },
  { name: 'interpreter-warm', atMost: 0.25, run: interpreterWarm },
  { name: 'schedule-scale', atMost: 1.5, run: scheduleScale },
];

function positive(text: string): number {
  if (/^[1-9]\d{0,3}$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a whole number from 1 to 9999.');
}

const names = [...OF_BASE, ...OF_IMAGE, ...OF_CLUSTER, ...ON_THEIR_OWN].map(({ name }) => name);
const { json, only, rounds } = new Command('npm run bench --')
  .option('--json <FILE>', 'also write the rows to this file')
  .addOption(new Option('--only <NAME...>', 'run these rows alone').choices(names).default(names))
  .option(
    '--rounds <N>',
    'samples of each side; rows that restart the stack take at most 3 or 5',
    positive,
    21,
  )
  .parse()
  .opts<{ json?: string; only: string[]; rounds: number }>();

const results: object[] = [];
// npm runs scripts in the checkout, and the path is relative to where the user is.
const save = () =>
  json &&
  writeFileSync(resolve(process.env.INIT_CWD ?? '', json), `${JSON.stringify(results, null, 2)}\n`);
save();

const traces = await startTraceCollector();
let stop = () => Promise.resolve();
process.once('SIGINT', () => void stop().finally(() => process.exit(130)));

async function describeNode(stack: Stack): Promise<NodeStatus> {
  const [node] = (await stack.client.call('node.list', {})).nodes;
  if (!node) throw new Error('the stack has no node');
  const { name, version, accelerator } = node.vmm;
  if (results.length === 0) {
    console.log(
      `${name} ${version} on ${accelerator} with ${node.frontEnd}; ${availableParallelism()} CPUs, ${cpus()[0]?.model}`,
    );
  }
  return node;
}

function report(name: string, atMost: number, { value, baseline, unit, notes }: Row): void {
  const ratio = value / baseline;
  const verdict = `${ratio <= atMost ? 'within' : 'ABOVE'} ${atMost}`;
  console.log(
    `\n${name}: ${value.toFixed(1)} ${unit} / ${baseline.toFixed(1)} ${unit} = ${ratio.toFixed(3)}, ${verdict}`,
  );
  for (const note of notes) console.log(`  ${note}`);
  results.push({ name, value, baseline, unit, ratio });
  save();
}

async function runOnBase(rows: typeof OF_BASE): Promise<void> {
  const stack = await startStack({ env: traces.env });
  stop = () => stack.stop();
  try {
    const node = await describeNode(stack);
    await stack.create();
    // Until it is shared, the node restores a plain copy, which is not what users get for long.
    await waitFor(() => sharedBoots(stack.home).length > 0);
    const nodeDir = join(stack.home, 'nodes', node.id);
    const floor = new Floor(stack.home, nodeDir, node.vmm);
    for (const { name, atMost, run } of rows) {
      await stack.deleteAll();
      report(name, atMost, await run({ stack, floor, traces, nodeDir, rounds }));
    }
  } finally {
    await stop();
  }
}

async function runOnImage(rows: typeof OF_IMAGE): Promise<void> {
  const site = await Site.open(await debianImage(), traces.env);
  stop = () => site.close();
  try {
    const { vmm } = await describeNode(site.stack);
    for (const { name, atMost, run } of rows) {
      report(name, atMost, await run({ site, vmm, traces, rounds }));
    }
  } finally {
    await stop();
  }
}

async function runOnCluster(rows: typeof OF_CLUSTER): Promise<void> {
  const far = await FarStore.open();
  stop = () => Promise.resolve(far.close());
  try {
    const stack = await startStack({ nodes: 2, env: { ...traces.env, ...far.env } });
    stop = () => stack.stop().finally(() => far.close());
    await describeNode(stack);
    await stack.client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
    for (const { name, atMost, run } of rows) {
      report(name, atMost, await run({ stack, far, traces, rounds }));
    }
  } finally {
    await stop();
  }
}

try {
  const chosen = ({ name }: { name: string }) => only.includes(name);
  if (OF_BASE.some(chosen)) await runOnBase(OF_BASE.filter(chosen));
  if (OF_IMAGE.some(chosen)) await runOnImage(OF_IMAGE.filter(chosen));
  if (OF_CLUSTER.some(chosen)) await runOnCluster(OF_CLUSTER.filter(chosen));
  for (const { name, atMost, run, obstacle } of ON_THEIR_OWN.filter(chosen)) {
    const why = await obstacle?.();
    if (why) console.log(`\n${name} is left out: ${why}`);
    else report(name, atMost, await run(rounds, (close) => (stop = close)));
  }
} finally {
  traces.close();
}
