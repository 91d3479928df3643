// `npm run bench`. docs/benchmarks.md gives the method of each row.
import { writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { join, resolve } from 'node:path';
import { startStack, startTraceCollector } from '@offshoot/testing';
import { Command, InvalidArgumentError, Option } from 'commander';
import { captureDisk } from './capture-disk';
import { cloneMemory } from './clone-memory';
import { Floor } from './floor/floor';
import { create, fork, resume } from './starts';

const BENCHMARKS = [
  { name: 'create', atMost: 2, run: create },
  { name: 'resume', atMost: 2, run: resume },
  { name: 'fork-8', atMost: 2, run: fork },
  { name: 'capture-disk', atMost: 2, run: captureDisk },
  { name: 'clone-memory', atMost: 0.12, run: cloneMemory },
];

function positive(text: string): number {
  if (/^[1-9]\d{0,3}$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a whole number from 1 to 9999.');
}

const names = BENCHMARKS.map(({ name }) => name);
const { json, only, rounds } = new Command('npm run bench --')
  .option('--json <FILE>', 'also write the rows to this file')
  .addOption(new Option('--only <NAME...>', 'run these rows alone').choices(names).default(names))
  .option('--rounds <N>', 'samples of each side', positive, 21)
  .parse()
  .opts<{ json?: string; only: string[]; rounds: number }>();

const results: object[] = [];
// npm runs scripts in the checkout, and the path is relative to where the user is.
const save = () =>
  json &&
  writeFileSync(resolve(process.env.INIT_CWD ?? '', json), `${JSON.stringify(results, null, 2)}\n`);
save();

const traces = await startTraceCollector();
const stack = await startStack({ env: traces.env });
process.once('SIGINT', () => void stack.stop().finally(() => process.exit(130)));
try {
  const [node] = (await stack.client.call('node.list', {})).nodes;
  if (!node) throw new Error('the stack has no node');
  const { name, version, accelerator } = node.vmm;
  console.log(
    `${name} ${version} on ${accelerator} with ${node.frontEnd}; ${availableParallelism()} CPUs, ${cpus()[0]?.model}`,
  );
  await stack.create();
  const nodeDir = join(stack.home, 'nodes', node.id);
  const bench = { stack, floor: new Floor(nodeDir, node.vmm), traces, nodeDir, rounds };

  for (const { name, atMost, run } of BENCHMARKS.filter((each) => only.includes(each.name))) {
    await stack.deleteAll();
    const { value, baseline, unit, notes } = await run(bench);
    const ratio = value / baseline;
    const verdict = `${ratio <= atMost ? 'within' : 'ABOVE'} ${atMost}`;
    console.log(
      `\n${name}: ${value.toFixed(1)} ${unit} / ${baseline.toFixed(1)} ${unit} = ${ratio.toFixed(3)}, ${verdict}`,
    );
    for (const note of notes) console.log(`  ${note}`);
    results.push({ name, value, baseline, unit, ratio });
    save();
  }
} finally {
  await stack.stop();
  traces.close();
}
