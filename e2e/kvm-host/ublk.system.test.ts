import { Writable } from 'node:stream';
import { expect, test } from 'vitest';
import { blockdBinary } from '@offshoot/assets';
import { probeFrontEnds } from '@offshoot/block-client';
import { runSuites } from './run-suites';

const KEPT_CHARS = 50_000;

test("blockd's front-end contract holds on ublk", async () => {
  const { ublk } = await probeFrontEnds(blockdBinary());
  if (!ublk.usable) console.log(`using the emulated KVM host: ${ublk.reason}`);

  let report = '';
  const output = new Writable({
    write(chunk, _encoding, done) {
      report = (report + chunk).slice(-KEPT_CHARS);
      done();
    },
  });
  const exitCode = await runSuites({
    args: ['--project=system', 'libs/block-client/src/front-end.system.test.ts'],
    env: { OFFSHOOT_TEST_FRONT_END: 'ublk', NO_COLOR: '1' },
    emulated: !ublk.usable,
    timeoutMs: 840_000,
    output,
  }).finally(() => console.log(report));

  expect(exitCode).toBe(0);
  // A suite that skipped itself would also exit with 0.
  expect(report).toMatch(/✓ .*ublk/);
});
