import { expect, test } from 'vitest';
import { describeReport } from './journal';
import { launch, obstacle } from './launch';

const kinds = [
  'kill scheduler',
  'kill nats',
  'kill s3',
  "cut Redis's power",
  'kill vm-host',
  'kill blockd',
  'kill a VMM',
  'lose a node',
  'cut a node off past the lease',
  "fill a node's disk",
  'corrupt a blob',
];

const why = obstacle();
if (why !== null) console.log(`skipped: the short chaos run, since ${why}`);

test.runIf(why === null)('a cluster keeps its promises under faults', async ({ signal }) => {
  const orders = { scenario: 'faults', seed: 1, faults: kinds.length, kinds } as const;
  const { report, logs } = await launch(orders, { signal });
  expect(report.violations, `${describeReport(report)}\nThe logs are in ${logs}\n`).toEqual([]);
  expect(Object.keys(report.faults).sort()).toEqual(kinds.toSorted());
  expect(report.checks.checksums).toBeGreaterThan(0);
});
