import { spawn, type ChildProcess } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseEnv } from 'node:util';
import { checkoutRoot, findProgram } from '@offshoot/assets';
import { initCluster, type ClusterOptions } from '@offshoot/cluster-config';
import { freePort } from './server';
import { waitFor } from './wait';

const MAX_LOG_CHARS = 2 ** 20;
/** Not 127.0.0.1, which every certificate names anyway. */
const HOSTS = ['127.0.0.2', '127.0.0.3', '127.0.0.4'] as const;

interface Started {
  child: ChildProcess;
  log: string;
}

/** Real servers and services on loopback, each run from its folder of `cluster init`. */
export class ConfiguredCluster {
  readonly host = HOSTS[0];
  readonly root = mkdtempSync(join(tmpdir(), 'offshoot-cluster-'));
  readonly dir = join(this.root, 'config');
  private readonly started = new Map<string, Started>();

  async init(options: ClusterOptions, natsServers: 1 | 3 = 1): Promise<void> {
    const { host, dir } = this;
    const natsPort = await freePort();
    await initCluster(dir, {
      prefix: dir,
      listen: host,
      hosts: [host],
      nats: HOSTS.slice(0, natsServers).map((each) => `${each}:${natsPort}`),
      redis: `${host}:${await freePort()}`,
      gateway: `${host}:${await freePort()}`,
      ...options,
    });
  }

  env(party: string): Record<string, string> {
    return parseEnv(readFileSync(join(this.dir, party, 'env'), 'utf8')) as Record<string, string>;
  }

  /** The process `nats-INDEX`. Servers that share a machine cannot all listen where the file says. */
  startNats(index = 0): Promise<void> {
    const name = `nats-${index}`;
    const command = ['nats-server', '-c', this.configureNats(index)];
    return this.start(name, command, /Server is ready/, { NATS_SERVER_NAME: name });
  }

  /** Has a running server read what `cluster init` has written since. */
  async reloadNats(index = 0): Promise<void> {
    const name = `nats-${index}`;
    const reloads = () => this.log(name).split('Reloaded server configuration').length;
    const before = reloads();
    this.configureNats(index);
    this.signal(name, 'SIGHUP');
    await waitFor(() => reloads() > before);
  }

  startRedis(): Promise<void> {
    return this.start(
      'redis',
      ['redis-server', join(this.dir, 'redis/server.conf')],
      /Ready to accept/,
    );
  }

  startService(party: string, more: Record<string, string> = {}): Promise<void> {
    const bundle = join(checkoutRoot(), 'dist', `${party.split('.')[0]}.js`);
    const inherited = Object.entries(process.env).filter(([name]) =>
      /^(HOME|XDG_.*|OFFSHOOT_(CACHE|FIRECRACKER|VMM|FRONT_END|TIMEOUT_SCALE))$/.test(name),
    );
    const env = { ...Object.fromEntries(inherited), ...this.env(party), ...more };
    return this.start(party, [process.execPath, bundle], /"msg":"ready"/, env);
  }

  /** The processes that have not ended. */
  running(): string[] {
    return [...this.started].filter(([, { child }]) => isAlive(child)).map(([name]) => name);
  }

  log(name: string): string {
    return this.started.get(name)?.log ?? '';
  }

  signal(name: string, signal: NodeJS.Signals): void {
    this.started.get(name)?.child.kill(signal);
  }

  async end(name: string, signal: NodeJS.Signals = 'SIGKILL'): Promise<void> {
    const child = this.started.get(name)?.child;
    if (child?.kill(signal)) await waitFor(() => !isAlive(child));
  }

  /** Nodes get to clear up, while the rest still serve them. */
  async stop(): Promise<void> {
    const nodes = this.running().filter((name) => name.startsWith('vm-host'));
    await Promise.allSettled(nodes.map((name) => this.end(name, 'SIGTERM')));
    await Promise.all(this.running().map((name) => this.end(name)));
    rmSync(this.root, { recursive: true, force: true });
  }

  /** Runs a program until it logs that it is `ready`. If it ends first, this throws its log. */
  async start(name: string, [command = '', ...args]: string[], ready: RegExp, env = {}) {
    const cwd = join(this.root, name);
    mkdirSync(cwd, { recursive: true });
    const child = spawn(findProgram(command) ?? command, args, {
      cwd,
      env: { PATH: process.env.PATH, ...env },
      stdio: ['ignore', 'pipe', 'pipe'],
    });
    const started = { child, log: '' };
    this.started.set(name, started);
    for (const stream of [child.stdout, child.stderr]) {
      stream.on('data', (text) => (started.log = `${started.log}${text}`.slice(-MAX_LOG_CHARS)));
    }
    let hasEnded = false;
    child.on('close', () => (hasEnded = true));
    await once(child, 'spawn');
    const isReady = () => ready.test(started.log);
    const failure = (cause?: unknown) =>
      new Error(`${name} is not ready:\n${started.log}`, { cause });
    await waitFor(() => hasEnded || isReady()).catch((cause: unknown) =>
      Promise.reject(failure(cause)),
    );
    if (!isReady()) throw failure();
  }

  private configureNats(index: number): string {
    const path = join(this.root, `nats-${index}.conf`);
    const text = readFileSync(join(this.dir, 'nats/server-2.9.conf'), 'utf8');
    writeFileSync(path, text.replaceAll(`"listen": "${this.host}`, `"listen": "${HOSTS[index]}`));
    return path;
  }
}

const isAlive = ({ exitCode, signalCode }: ChildProcess) =>
  exitCode === null && signalCode === null;
