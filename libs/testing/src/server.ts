import { spawn, type ChildProcess } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { createServer, connect, type AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { chooseImage, startContainer } from './containers';
import { findProgram } from '@offshoot/assets';
import { waitFor } from './wait';

const OUTPUT_TAIL_CHARS = 2000;
const PORT_ATTEMPTS = 5;

/** How to run one kind of server, as a local program or in a container. */
export interface ServerKind {
  name: 'nats' | 'redis' | 's3';
  command: string;
  args(place: { host: string; port: number; dir: string }): string[];
  env?: Record<string, string>;
  /** What to send it, and what it answers once it serves. */
  greeting: { send: string; expect: RegExp };
}

/** A real server on a loopback port. */
export interface TestServer {
  url: string;
  /** Ends it as a crash would, and keeps its data. */
  kill(): Promise<void>;
  /** Kills it if it runs, and starts it on the same port with the same data. */
  restart(): Promise<void>;
  /** Ends it and deletes its data. */
  stop(): Promise<void>;
}

export type RunningServer = Omit<TestServer, 'url'> & { port: number };

const announced = new Set<string>();

/** In a container where that can be had, else as a local program. It says once which. */
export async function startServer(kind: ServerKind): Promise<RunningServer> {
  const { image, news } = await chooseImage(kind.name);
  if (!announced.has(kind.name)) process.stderr.write(`test server ${kind.name}: ${news}\n`);
  announced.add(kind.name);
  // Another process may take a port between its choice and its use.
  for (let attempt = 1; ; attempt++) {
    const port = await freePort();
    try {
      if (!image) return await startProgram(kind, port);
      return await startContainer(kind, image, port, () => serves(kind, port));
    } catch (error) {
      const taken = /already (in use|allocated)/i.test((error as Error).message);
      if (!taken || attempt === PORT_ATTEMPTS) throw error;
    }
  }
}

async function startProgram(kind: ServerKind, port: number): Promise<RunningServer> {
  const program = findProgram(kind.command);
  if (!program) throw new Error(`${kind.command} is missing: run \`npm run setup -- --tests\``);
  const dir = await mkdtemp(join(tmpdir(), `offshoot-${kind.name}-`));
  let child: ChildProcess | undefined;
  const kill = async () => {
    if (child?.pid && child.kill('SIGKILL')) await once(child, 'exit');
  };
  const stop = () => kill().then(() => rm(dir, { recursive: true, force: true }));
  const restart = async () => {
    await kill();
    const started = spawn(program, kind.args({ host: '127.0.0.1', port, dir }), {
      stdio: ['ignore', 'pipe', 'pipe'],
      env: { PATH: process.env.PATH, HOME: dir, ...kind.env },
    });
    child = started;
    let [output, ended] = ['', false];
    for (const stream of [started.stdout, started.stderr]) {
      stream.on('data', (text) => (output = `${output}${text}`.slice(-OUTPUT_TAIL_CHARS)));
    }
    started.on('close', () => (ended = true));
    await once(started, 'spawn');
    await waitFor(() => ended || serves(kind, port));
    if (ended) throw new Error(`${program} ended as it started:\n${output}`);
  };
  await restart().catch((error: unknown) => stop().then(() => Promise.reject(error as Error)));
  return { port, kill, restart, stop };
}

function serves({ greeting }: ServerKind, port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const socket = connect(port, '127.0.0.1').setTimeout(2000, () => socket.destroy());
    socket.on('error', () => undefined).on('close', () => resolve(false));
    socket.once('data', (answer) => {
      resolve(greeting.expect.test(answer.toString()));
      socket.destroy();
    });
    socket.write(greeting.send);
  });
}

export async function freePort(): Promise<number> {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  await once(server.close(), 'close');
  return port;
}
