import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { checkoutRoot, isPackage, loadAssets, SetupNeededError } from '@offshoot/assets';

export function setUp(words: string[] = []): void {
  const script = join(checkoutRoot(), 'deploy/setup/bootstrap.sh');
  // Our stdin may be meant for a guest's command, and sudo asks on the terminal.
  const { status } = spawnSync('sh', [script, ...words], {
    stdio: ['ignore', 'inherit', 'inherit'],
  });
  if (status !== 0) throw new Error('set-up failed; mend the cause above, and run this again');
}

/** An installed package sets itself up at its first use. A checkout has `npm run setup`. */
export function requireSetUp(): void {
  try {
    loadAssets();
  } catch (error) {
    if (!(error instanceof SetupNeededError && isPackage())) throw error;
    setUp();
    loadAssets();
  }
}
