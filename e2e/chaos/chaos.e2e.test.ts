import { expect, test } from 'vitest';
import { FAULTS } from './faults/kinds';
import { describeReport } from './journal';
import { launch, obstacle } from './launch';

const why = obstacle();
if (why !== null) console.log(`skipped: the short chaos run, since ${why}`);

test.runIf(why === null)(
  'a cluster keeps its promises under one fault of each kind',
  async ({ signal }) => {
    const kinds = Object.keys(FAULTS);
    const { report, logs } = await launch(
      { scenario: 'faults', seed: 1, faults: kinds.length, kinds },
      { signal },
    );
    expect(report.violations, `${describeReport(report)}\nThe logs are in ${logs}\n`).toEqual([]);
    expect(Object.keys(report.faults).sort()).toEqual(kinds.sort());
    expect(report.checks.checksums).toBeGreaterThan(0);
  },
);
