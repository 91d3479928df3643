// `npm run test:chaos`: a seeded workload on three nodes, under faults. docs/failures.md has the method.
import { randomInt } from 'node:crypto';
import { Command, InvalidArgumentError, Option } from 'commander';
import { FAULTS } from './faults/kinds';
import { describeReport } from './journal';
import { launch, obstacle, type Orders } from './launch';

const FULL_RUN_FAULTS = 210;

function wholeNumber(text: string): number {
  if (!/^\d{1,9}$/.test(text)) throw new InvalidArgumentError('It must be a whole number.');
  return Number(text);
}

const options = new Command('npm run test:chaos --')
  .option('--seed <n>', 'decides the faults and the workload (default: a random one)', wholeNumber)
  .option('--faults <n>', 'how many to inject', wholeNumber, FULL_RUN_FAULTS)
  .addOption(
    new Option('--only <kind...>', 'inject only these kinds, and no outages')
      .choices(Object.keys(FAULTS))
      .implies({ outages: false }),
  )
  .option('--keep-logs', 'keep the logs of a run that passes, too')
  .option('--no-outages', 'leave out the three outages of a minute')
  .parse()
  .opts<{ seed?: number; faults: number; only?: string[]; keepLogs?: true; outages: boolean }>();

const why = obstacle();
if (why !== null) {
  console.error(`The chaos run cannot start: ${why}`);
  process.exit(2);
}

const stop = new AbortController();
for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(name, () => stop.abort());

const {
  seed = randomInt(1_000_000),
  faults,
  only: kinds = Object.keys(FAULTS),
  keepLogs,
} = options;
const scenarios: Orders['scenario'][] = [
  ...(faults > 0 || !options.outages ? (['faults'] as const) : []),
  ...(options.outages ? (['outages'] as const) : []),
];
console.error(`Seed ${seed}`);
// The outages are mostly waiting, so they have a cluster of their own at the same time.
const results = await Promise.allSettled(
  scenarios.map((scenario) =>
    launch({ scenario, seed, faults, kinds }, { signal: stop.signal, keepLogs }),
  ),
);
for (const [index, result] of results.entries()) {
  console.log(`\n=== The ${scenarios[index]} ===`);
  if (result.status === 'rejected') console.log((result.reason as Error).message);
  else console.log(describeReport(result.value.report));
  const passed = result.status === 'fulfilled' && result.value.report.violations.length === 0;
  if (result.status === 'fulfilled' && (!passed || keepLogs)) {
    console.log(`The logs are in ${result.value.logs}`);
  }
  if (!passed) process.exitCode = stop.signal.aborted ? 130 : 1;
}
