import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot, loadAssets, type Assets } from '@offshoot/assets';
import { probeMachine } from '@offshoot/vmm';
import { runSuites } from './run-suites';

const SUITES = [
  'libs/vmm/src/firecracker/firecracker.system.test.ts',
  'libs/testing/src/vmm-contract.system.test.ts',
  'e2e/lifecycle.e2e.test.ts',
  'e2e/pools.e2e.test.ts',
  'e2e/cluster.e2e.test.ts',
  'e2e/rl/history.e2e.test.ts',
  'e2e/rl/grading.e2e.test.ts',
  'e2e/rl/idle.e2e.test.ts',
  'e2e/adoption.faults.test.ts',
  'e2e/volumes.e2e.test.ts',
  'e2e/network/network.e2e.test.ts',
];
const TIMEOUT_MS = 6 * 3600_000;

function assetsWithFirecracker(): Assets {
  if (!loadAssets().firecracker) {
    // A plain set-up does not repeat a download that failed lately.
    const setup = join(checkoutRoot(), 'deploy/setup/bootstrap.sh');
    spawnSync('sh', [setup, '--firecracker'], { stdio: 'inherit' });
  }
  const assets = loadAssets();
  if (assets.firecracker) return assets;
  throw new Error(
    `There is no Firecracker binary to test: ${assets.firecrackerAbsence}\n` +
      'Set OFFSHOOT_FIRECRACKER to a folder that holds firecracker and jailer.',
  );
}

async function main(args: string[]): Promise<number> {
  const frontEnd = process.env.OFFSHOOT_FRONT_END || 'ublk';
  if (frontEnd !== 'ublk' && frontEnd !== 'fuse') {
    throw new Error(`OFFSHOOT_FRONT_END must be ublk or fuse here, not ${frontEnd}`);
  }
  // Vitest would pass over a missing file as long as it found another.
  const missing = SUITES.find((path) => !existsSync(join(checkoutRoot(), path)));
  if (args.length === 0 && missing) throw new Error(`${missing} is missing`);

  const can = await probeMachine(assetsWithFirecracker());
  const lacking = (['firecracker', frontEnd] as const).find((part) => !can[part].usable);
  console.error(
    lacking
      ? `Testing in the emulated KVM host, since ${lacking} cannot run here: ${can[lacking].reason}`
      : `Testing Firecracker with ${frontEnd} on this machine`,
  );
  return runSuites({
    args: args.length > 0 ? args : SUITES,
    env: { OFFSHOOT_VMM: 'firecracker', OFFSHOOT_FRONT_END: frontEnd },
    emulated: lacking !== undefined,
    timeoutMs: TIMEOUT_MS,
    output: process.stdout,
  });
}

try {
  process.exitCode = await main(process.argv.slice(2));
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}
