import { spawnSync } from 'node:child_process';
import { Namespace } from '@offshoot/testing';

const MARK = 'OFFSHOOT_TEST_ISOLATED';
const ENTER = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"';

/** The setting that gives a stack's guests a network, if that would lead nowhere. */
export const networking = { OFFSHOOT_NETWORK: process.env[MARK] ? 'on' : 'off' };

/**
 * Runs this program anew in a network namespace that has only loopback, and exits as it does. It
 * returns in that run, or if there can be no namespace. `before` still has the machine's network.
 */
export async function isolate(before?: () => Promise<unknown>): Promise<void> {
  if (process.env[MARK]) return;
  await before?.();
  const obstacle = Namespace.obstacle();
  if (obstacle) return console.log(`Guests have no network: ${obstacle}`);
  // The other run gets Ctrl-C too, and clears up.
  process.on('SIGINT', () => undefined);
  const again = [process.execPath, ...process.execArgv, ...process.argv.slice(1)];
  const { status } = spawnSync('unshare', ['--net', 'sh', '-c', ENTER, 'isolated', ...again], {
    stdio: 'inherit',
    env: { ...process.env, [MARK]: '1' },
  });
  process.exit(status ?? 1);
}
