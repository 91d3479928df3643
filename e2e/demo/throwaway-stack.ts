import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, readdir, readFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { connect, type Client } from '@offshoot/sdk';

const COMPLAINTS_PER_LOG = 3;
const MAX_COMPLAINT_LENGTH = 1000;

/**
 * Holds the stack until its stdin closes, which also happens if the demo is killed outright. It
 * prints one line once `up` has succeeded or failed.
 */
const KEEPER = `trap '' PIPE
if "$@" up --detach; then echo up; else echo failed; fi
read -r _
said=$("$@" down 2>&1) || { printf '%s\\n' "$said" >&2; exit 1; }
rm -rf --one-file-system -- "$OFFSHOOT_HOME"`;

export interface ThrowawayStack {
  /** A client on the stack's NATS door, once that is up. */
  connect(): Promise<Client>;
  /** The last warnings and errors in the logs, which go when the stack does. */
  complaints(): Promise<string[]>;
  /** Stops the stack and deletes its home. */
  remove(): Promise<void>;
}

/** Starts a stack in a temporary home, whatever stack the user's settings name. */
export async function startThrowawayStack(): Promise<ThrowawayStack> {
  const home = await mkdtemp(join(tmpdir(), 'offshoot-demo-'));
  // The tour needs no network, so it leaves the machine's routing as it is.
  const own = {
    OFFSHOOT_PORT: '',
    OFFSHOOT_PROXY_PORT: '',
    OFFSHOOT_HOST: '',
    OFFSHOOT_NETWORK: 'off',
  };
  const env = { ...process.env, ...own, OFFSHOOT_HOME: home };
  const cli = join(checkoutRoot(), 'bin/offshoot.js');
  const keeper = spawn('sh', ['-c', KEEPER, 'keeper', process.execPath, cli], {
    env,
    detached: true,
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const exited = once(keeper, 'exit');
  const verdict = Promise.race([once(keeper.stdout, 'data'), exited]);
  return {
    async connect() {
      if (String((await verdict)[0]).trim() !== 'up') throw new Error('the stack did not start');
      const printed = await promisify(execFile)(process.execPath, [cli, 'env', '--json'], { env });
      const variables = JSON.parse(printed.stdout) as Record<string, string>;
      return connect({
        url: variables.OFFSHOOT_URL,
        apiKey: variables.OFFSHOOT_API_KEY,
        natsUrl: variables.OFFSHOOT_NATS_URL,
        user: variables.OFFSHOOT_NATS_USER,
        password: variables.OFFSHOOT_NATS_PASSWORD,
        inbox: variables.OFFSHOOT_NATS_INBOX,
      });
    },
    async complaints() {
      const logs = join(home, 'logs');
      // A stack that never started has no logs.
      const names = await readdir(logs).catch(() => []);
      const texts = await Promise.all(names.map((name) => readFile(join(logs, name), 'utf8')));
      return texts
        .flatMap((text) =>
          text
            .split('\n')
            .filter((line) => /"level":"(warn|error|fatal)"/.test(line))
            .slice(-COMPLAINTS_PER_LOG),
        )
        .map((line) => line.slice(0, MAX_COMPLAINT_LENGTH));
    },
    async remove() {
      keeper.stdin.end();
      if ((await exited)[0] !== 0) throw new Error(`the stack in ${home} did not stop cleanly`);
    },
  };
}
