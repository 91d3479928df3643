// `npm run bench`. docs/benchmarks.md gives the method of each row.
import { join } from 'node:path';
import { SCOPES, type NodeStatus } from '@offshoot/contracts';
import { startStack, startTraceCollector, waitFor, type Stack } from '@offshoot/testing';
import { Command, Option } from 'commander';
import { FarStore } from './far-store';
import { Floor } from './floor/floor';
import { debianImage } from './images/debian-image';
import { Site } from './images/site';
import { isolate, networking } from './isolate';
import type { Row } from './measure';
import { positive } from './options';
import { Report } from './report';
import { NAMES, OF_BASE, OF_CLUSTER, OF_IMAGE, ON_THEIR_OWN, type Entry } from './rows';
import { sharedBoots } from './stored';

const { only, rounds, ...files } = new Command('npm run bench --')
  .option('--json <FILE>', 'also write the rows to this file')
  .option('--chart <FILE>', "draw where a start's time goes, as SVG")
  .addOption(new Option('--only <NAME...>', 'run these rows alone').choices(NAMES).default(NAMES))
  .option('--rounds <N>', 'samples of each side; slow rows take at most 3 to 9', positive(9999), 21)
  .parse()
  .opts<{ json?: string; chart?: string; only: string[]; rounds: number }>();
const chosen = ({ name }: { name: string }) => only.includes(name);

await isolate(async () => OF_IMAGE.some(chosen) && debianImage());
const report = new Report(files);
const traces = await startTraceCollector();
const env = { ...traces.env, ...networking };

/** What is open, oldest first. */
const closers: (() => Promise<void> | void)[] = [];
const onEnd = (close: (typeof closers)[number]) => void closers.push(close);
async function closeDownTo(count: number): Promise<void> {
  while (closers.length > count) await closers.pop()?.();
}
process.once('SIGINT', () => void closeDownTo(0).finally(() => process.exit(130)));

async function scoped(work: () => Promise<void>): Promise<void> {
  const count = closers.length;
  await work().finally(() => closeDownTo(count));
}

async function runRows<Run>(rows: Entry<Run>[], call: (run: Run) => Promise<Row>): Promise<void> {
  for (const row of rows.filter(chosen)) {
    const why = await row.obstacle?.();
    if (why) console.log(`\n${row.name} is left out: ${why}`);
    else await scoped(async () => report.add(row, await call(row.run)));
  }
}

/** From here on the stack's client has a key like any user's, which the gateway must look up. */
async function enter(stack: Stack): Promise<NodeStatus> {
  const { secret } = await stack.client.call('key.create', { scopes: [...SCOPES] });
  await stack.client.close();
  stack.client = await stack.connect('nats', 0, secret);
  return describe(stack);
}

async function describe(stack: Stack): Promise<NodeStatus> {
  const [node] = (await stack.client.call('node.list', {})).nodes;
  if (!node) throw new Error('the stack has no node');
  report.describe(node);
  return node;
}

async function runOnBase(set: (typeof OF_BASE)[number]): Promise<void> {
  const stack = await startStack({ env: { ...env, ...set.env } });
  onEnd(() => stack.stop());
  const node = await enter(stack);
  await stack.client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
  const [base] = await waitFor(() => sharedBoots(stack.home).length > 0 && sharedBoots(stack.home));
  const nodeDir = join(stack.home, 'nodes', node.id);
  const floor = new Floor(stack.home, nodeDir, node.vmm, base);
  await runRows(set.rows, async (run) => {
    await stack.deleteAll();
    return run({ stack, node, floor, traces, nodeDir, rounds, onEnd });
  });
}

async function runOnImage(): Promise<void> {
  const site = await Site.open(await debianImage(), env);
  onEnd(() => site.close());
  const { vmm } = await describe(site.stack);
  await runRows(OF_IMAGE, (run) => run({ site, vmm, traces, rounds }));
}

async function runOnCluster(): Promise<void> {
  const far = await FarStore.open();
  onEnd(() => far.close());
  const stack = await startStack({ nodes: 2, env: { ...env, ...far.env } });
  onEnd(() => stack.stop());
  await describe(stack);
  await stack.client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
  await runRows(OF_CLUSTER, (run) => run({ stack, far, traces, rounds }));
}

try {
  for (const set of OF_BASE) if (set.rows.some(chosen)) await scoped(() => runOnBase(set));
  if (OF_IMAGE.some(chosen)) await scoped(runOnImage);
  if (OF_CLUSTER.some(chosen)) await scoped(runOnCluster);
  await runRows(ON_THEIR_OWN, (run) => run(rounds, onEnd));
} finally {
  traces.close();
}
