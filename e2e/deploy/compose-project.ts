import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { parseEnv, promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { findProgram, TIMEOUT_SCALE } from '@offshoot/testing';
import type { Engine } from './engine';

const COMMAND_TIMEOUT_MS = 900_000 * TIMEOUT_SCALE;

/** deploy/compose.yaml under a name of its own, worked as docs/reference/compose.md tells a user to. */
export class ComposeProject {
  readonly name = `offshoot-test-${randomBytes(4).toString('hex')}`;
  private readonly env: NodeJS.ProcessEnv;

  constructor(
    private readonly engine: Engine,
    private readonly scratch: string,
    variables: Record<string, string>,
  ) {
    // A developer's own `offshoot env` must not lead the CLI to their stack.
    const inherited = Object.entries(engine.env).filter(
      ([name]) => !/^(OFFSHOOT_(?!TIMEOUT_SCALE)|COMPOSE_)/.test(name),
    );
    const own = { OFFSHOOT_HOME: scratch, OFFSHOOT_IMAGE: this.name };
    this.env = { ...Object.fromEntries(inherited), ...variables, ...own };
  }

  /** Runs a command on the host, and returns its stdout, trimmed. A failure throws. */
  async run(...command: string[]): Promise<string> {
    const options = { env: this.env, cwd: checkoutRoot(), timeout: COMMAND_TIMEOUT_MS };
    const running = promisify(execFile)(...this.engine.beside(command), {
      ...options,
      maxBuffer: 64 * 2 ** 20,
    });
    running.child.stdin?.end();
    return (await running).stdout.trim();
  }

  compose(...words: string[]): Promise<string> {
    const standalone = findProgram('docker-compose');
    const files = ['-f', 'deploy/compose.yaml', '-f', 'e2e/deploy/compose.closed.yaml'];
    const options = [...files, '--env-file', '/dev/null', '-p', this.name];
    return this.run(...(standalone ? [standalone] : ['docker', 'compose']), ...options, ...words);
  }

  /** The first time, this builds the product's image. */
  async up(): Promise<void> {
    await this.compose('up', '--wait', '--pull', 'never');
  }

  async remove(): Promise<void> {
    await this.compose('down', '--volumes', '--timeout', '30');
    await this.run('docker', 'image', 'rm', '--force', this.name);
  }

  /** Points `cli` at the cluster. */
  async logIn(): Promise<void> {
    await this.compose('cp', 'init:/client', this.scratch);
    const client = join(this.scratch, 'client');
    Object.assign(this.env, parseEnv(await readFile(join(client, 'env'), 'utf8')), {
      NODE_EXTRA_CA_CERTS: join(client, 'ca.crt'),
    });
  }

  cli(...words: string[]): Promise<string> {
    return this.run(process.execPath, 'bin/offshoot.js', ...words);
  }

  async cliJson<T>(...words: string[]): Promise<T> {
    return JSON.parse(await this.cli(...words, '--json')) as T;
  }
}
