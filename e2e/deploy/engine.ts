import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, open, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseEnv, promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { findProgram, waitFor } from '@offshoot/testing';

export interface Engine {
  /** This process's environment, with what names the engine. */
  env: NodeJS.ProcessEnv;
  /** Makes a command run where the engine publishes its ports. */
  beside(command: string[]): [program: string, args: string[]];
  stop(): Promise<void>;
}

/** The engine's files in /run would clash with those of the machine's own. */
const ISOLATE = 'ip link set lo up && mount -t tmpfs tmpfs /run && exec "$@"';

/**
 * Runs `work` with the engine that DOCKER_HOST names, or else with one of its own, which is gone
 * afterwards. Ctrl-C ends the commands that `work` waits for, and the clearing up still happens.
 */
export async function withEngine(work: (engine: Engine) => Promise<void>): Promise<void> {
  process.on('SIGINT', () => undefined);
  const engine: Engine = process.env.DOCKER_HOST
    ? {
        env: process.env,
        beside: ([program = '', ...args]) => [program, args],
        stop: async () => {},
      }
    : await startEngine();
  try {
    await work(engine);
  } finally {
    await engine.stop();
  }
}

/**
 * It has a network namespace of its own, with nothing but loopback. So its bridges and rules leave
 * the machine's alone, and no container has a way out.
 */
export async function startEngine(): Promise<Engine> {
  const dockerd = findProgram('dockerd');
  if (!dockerd || process.getuid?.() !== 0) {
    throw new Error(
      "this needs root and dockerd (Debian's docker.io), or DOCKER_HOST naming a local engine",
    );
  }
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-docker-'));
  const host = `unix://${dir}/socket`;
  const config = {
    hosts: [host],
    'data-root': join(dir, 'data'),
    'exec-root': '/run/docker',
    'ip-masq': false,
  };
  await writeFile(join(dir, 'daemon.json'), JSON.stringify(config));
  const log = await open(join(dir, 'log'), 'w');
  // Ctrl-C spares it, so that a test can still clear up, but it never outlives this process.
  const command = ['setpriv', '--pdeathsig=TERM', dockerd, `--config-file=${dir}/daemon.json`];
  const daemon = spawn('unshare', ['--net', '--mount', 'sh', '-c', ISOLATE, 'sh', ...command], {
    detached: true,
    env: { PATH: `${process.env.PATH}:/usr/sbin:/sbin` },
    stdio: ['ignore', log.fd, log.fd],
  });
  await log.close();
  const exited = once(daemon, 'exit');
  const env = { ...process.env, DOCKER_HOST: host, DOCKER_CONFIG: join(dir, 'client') };
  async function stop() {
    daemon.kill('SIGTERM');
    await exited;
    await rm(dir, { recursive: true, force: true });
  }
  try {
    const ended = () => daemon.exitCode !== null;
    await waitFor(
      () => ended() || promisify(execFile)('docker', ['version'], { env }).then(Boolean),
    );
    if (ended()) throw new Error(`dockerd ended:\n${await readFile(join(dir, 'log'), 'utf8')}`);
  } catch (error) {
    await stop();
    throw error;
  }
  const beside = (words: string[]): [string, string[]] => [
    'nsenter',
    [`--net=/proc/${daemon.pid}/ns/net`, ...words],
  ];
  return { env, beside, stop };
}

/** Makes the images on the engine, and returns the variables that name them. */
export async function makeImages({ env }: Engine, which: 'servers' | 'all') {
  const args = ['--import', 'tsx', 'deploy/docker/local-images.ts', which];
  const making = promisify(execFile)(process.execPath, args, { env, cwd: checkoutRoot() });
  making.child.stderr?.pipe(process.stderr);
  return parseEnv((await making).stdout) as Record<string, string>;
}
