import { execFile } from 'node:child_process';
import { cp, mkdir, mkdtemp, readdir, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { connect, type Client, type ExecResult, type RequestOf } from '@offshoot/sdk';
import type { Namespace } from './namespace';
import { waitFor } from './wait';

const MAX_ERRORS_SHOWN = 3;
/** Nothing listens there, and no test can be given the port by chance. */
const CLOSED_PROXY = 'http://127.0.0.1:1';

/** The variable that names an object store in which `base` has booted. */
export const BOOTED_STORE = 'OFFSHOOT_TEST_BOOTED_STORE';

export interface StackOptions {
  /** Its object store begins as a copy of that one, which spares it the boot. */
  booted?: boolean;
  nodes?: number;
  /** Of each service but vm-host: the processes `scheduler`, `scheduler-2`, and so on. */
  replicas?: number;
  /** Settings for the stack's services. */
  env?: Record<string, string>;
  /** The stack runs in this, where its guests may be given a network. */
  namespace?: Namespace;
  /** Runs on the empty home, before `up`. */
  prepare?(home: string): Promise<void> | void;
}

export interface StackProcess {
  name: string;
  state: string;
  pid: number | null;
  url: string | null;
}

/** A real local stack in a home of its own, started and stopped by the CLI as a user would. */
export class Stack {
  /** What `offshoot env` prints. */
  variables: Record<string, string> = {};
  /** Calls go over NATS, and are never retried, so that a test sees each failure. */
  client!: Client;

  constructor(
    readonly home: string,
    /** The environment in which the CLI finds this stack. */
    readonly env: NodeJS.ProcessEnv,
    private readonly namespace?: Namespace,
  ) {}

  /** Runs the CLI, and returns its stdout. A failure throws. */
  async cli(...words: string[]): Promise<string> {
    const own = [process.execPath, join(checkoutRoot(), 'bin/offshoot.js'), ...words];
    const [program = '', ...rest] = [...(this.namespace?.enter ?? []), ...own];
    return (await promisify(execFile)(program, rest, { env: this.env })).stdout;
  }

  async up(nodes = 1, replicas?: number): Promise<void> {
    const more = replicas === undefined ? [] : ['--replicas', `${replicas}`];
    await this.cli('up', '--detach', '--nodes', `${nodes}`, ...more);
    this.variables = JSON.parse(await this.cli('env', '--json')) as Record<string, string>;
    for (const name of ['OFFSHOOT_URL', 'OFFSHOOT_NATS_URL']) {
      if (this.namespace)
        this.variables[name] = await this.namespace.expose(this.variables[name] ?? '');
    }
    this.client = await this.connect('nats');
  }

  async down(): Promise<void> {
    await (this.client as Client | undefined)?.close();
    await this.cli('down');
  }

  connect(transport: 'nats' | 'http', retryForMs = 0, apiKey?: string): Promise<Client> {
    const variable = (name: string) => this.variables[`OFFSHOOT_${name}`];
    return connect({
      transport,
      retryForMs,
      url: variable('URL'),
      apiKey: apiKey ?? variable('API_KEY'),
      natsUrl: variable('NATS_URL'),
      user: variable('NATS_USER'),
      password: variable('NATS_PASSWORD'),
      inbox: variable('NATS_INBOX'),
    });
  }

  async create(request: Partial<RequestOf<'sandbox.create'>> = {}): Promise<string> {
    return (await this.client.call('sandbox.create', { template: 'base', ...request })).id;
  }

  exec(
    id: string,
    script: string,
    more: Partial<RequestOf<'sandbox.exec'>> = {},
  ): Promise<ExecResult> {
    return this.client.call('sandbox.exec', { id, script, ...more });
  }

  /** Runs shell text, and returns its stdout, trimmed. Anything but exit code 0 throws. */
  async sh(...command: Parameters<Stack['exec']>): Promise<string> {
    const result = await this.exec(...command);
    if (result.exitCode === 0) return result.stdout.trim();
    throw new Error(`${command[1]} ended with ${JSON.stringify(result)}`);
  }

  async deleteAll(): Promise<void> {
    for (;;) {
      const { sandboxes } = await this.client.call('sandbox.list', {});
      if (sandboxes.length === 0) return;
      await Promise.all(sandboxes.map(({ id }) => this.client.call('sandbox.delete', { id })));
    }
  }

  async processes(): Promise<StackProcess[]> {
    return JSON.parse(await this.cli('status', '--json')) as StackProcess[];
  }

  /** Waits until the process of this name is ready, and is not the process `other`. */
  ready(name: string, other?: number): Promise<{ pid: number; url: string }> {
    let seen: string | undefined;
    return waitFor(async () => {
      // The CLI is slow to start, so it is asked only when the supervisor has written something new.
      const written = await readFile(join(this.home, 'run.json'), 'utf8');
      if (written === seen) return false;
      const processes = await this.processes();
      seen = written;
      const { state, pid, url } = processes.find((each) => each.name === name) ?? {};
      return state === 'ready' && !!pid && !!url && pid !== other && { pid, url };
    });
  }

  /** Signals one of the stack's processes, and waits until the supervisor has replaced it. */
  async restart(name: string, signal: NodeJS.Signals = 'SIGKILL'): Promise<void> {
    const { pid } = await this.ready(name);
    process.kill(pid, signal);
    await this.ready(name, pid);
  }

  /** Stops everything. Sandboxes are deleted first, since pausing them would only take time. */
  async stop(beforeRemoval?: () => Promise<void> | void): Promise<void> {
    // A test may have left the stack down or broken, and `down` still has to run.
    await this.deleteAll().catch(() => undefined);
    await this.down();
    await this.printErrors();
    await beforeRemoval?.();
    await rm(this.home, { recursive: true, force: true });
  }

  /** The logs go with the home, and an `internal` error's cause is nowhere else. */
  private async printErrors(): Promise<void> {
    const logs = join(this.home, 'logs');
    for (const name of await readdir(logs)) {
      const lines = (await readFile(join(logs, name), 'utf8')).split('\n');
      const errors = lines.filter((line) => line.startsWith('{"level":"error"'));
      for (const line of errors.slice(0, MAX_ERRORS_SHOWN)) console.error(`${name}: ${line}`);
    }
  }
}

export async function startStack(options: StackOptions = {}): Promise<Stack> {
  const home = await mkdtemp(join(tmpdir(), 'offshoot-'));
  if (options.booted) {
    const store = process.env[BOOTED_STORE];
    if (!store) throw new Error('"booted" is for the projects e2e, faults and manual');
    await cp(store, join(home, 'store'), { recursive: true });
  }
  await options.prepare?.(home);
  // A developer's own `offshoot env` must not lead a test to their stack.
  const inherited = Object.entries(process.env).filter(
    ([name]) =>
      !/^OFFSHOOT_(URL|PORT|PROXY_.*|API_KEY|NATS_.*|STORE_URL|S3_.*)$/.test(name) &&
      !/^(https?|all|no)_proxy$/i.test(name),
  );
  const noLogins = join(home, 'docker');
  await mkdir(noLogins, { recursive: true });
  const stack = new Stack(
    home,
    {
      ...Object.fromEntries(inherited),
      // No test reads a developer's logins, or reaches a registry that is not on loopback.
      DOCKER_CONFIG: noLogins,
      HTTPS_PROXY: CLOSED_PROXY,
      HTTP_PROXY: CLOSED_PROXY,
      NO_PROXY: 'localhost,127.0.0.1,::1',
      // A test's guests have no route off the machine.
      OFFSHOOT_NETWORK: 'off',
      ...options.env,
      OFFSHOOT_HOME: home,
    },
    options.namespace,
  );
  await stack.up(options.nodes, options.replicas);
  return stack;
}
