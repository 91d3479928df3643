import { execFile, spawn, spawnSync, type ChildProcess, type SendHandle } from 'node:child_process';
import type { Socket as UdpSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer, type AddressInfo, type Server } from 'node:net';
import { promisify } from 'node:util';
import { KeyedQueue } from '@offshoot/service';

const SYSTEM_PATH = '/usr/local/sbin:/usr/sbin:/sbin';
const env = { PATH: `${process.env.PATH}:${SYSTEM_PATH}` };

/** Holds the namespace. A socket stays in the namespace that made it, whoever it is handed to. */
const KEEPER = `
const net = require('node:net'), dgram = require('node:dgram');
process.on('disconnect', () => process.exit()).on('message', ({ kind, host, port }, given) => {
  const give = (socket) => process.send('made', socket, () => socket.close());
  if (kind === 'tcp') return void net.createServer().listen(port, host, function () { give(this); });
  if (kind === 'udp') return void dgram.createSocket('udp4').bind(port, host, function () { give(this); });
  given.on('connection', (client) => {
    const server = net.connect({ port, host, noDelay: true });
    for (const [from, to] of [[client.setNoDelay(), server], [server, client]]) from.on('error', () => to.destroy()).pipe(to);
  });
  process.send('relaying');
}).send('ready');`;

/** A network namespace of a test's own. It has loopback and no more, until the test adds links. */
export class Namespace {
  private readonly turns = new KeyedQueue();

  private constructor(private readonly keeper: ChildProcess) {}

  /** Why this machine cannot have one, or null if it can. */
  static obstacle(): string | null {
    const { status, stderr, error } = spawnSync('unshare', ['--net', 'true'], { env });
    if (status === 0) return null;
    return `it needs root, for network namespaces: ${error?.message ?? stderr.toString().trim()}`;
  }

  static async create(): Promise<Namespace> {
    const keeper = spawn('unshare', ['--net', process.execPath, '-e', KEEPER], {
      env,
      stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
    });
    await once(keeper, 'message');
    const namespace = new Namespace(keeper);
    await namespace.sh('ip link set lo up');
    return namespace;
  }

  get path(): string {
    return `/proc/${this.keeper.pid}/ns/net`;
  }

  /** The command prefix that leads into it. */
  get enter(): string[] {
    return ['nsenter', `--net=${this.path}`];
  }

  async sh(script: string): Promise<string> {
    const words = [`--net=${this.path}`, 'sh', '-ec', script];
    return (await promisify(execFile)('nsenter', words, { env })).stdout;
  }

  /** A socket that listens in it, for this process to serve. */
  listen(port: number, host = '0.0.0.0'): Promise<Server> {
    return this.ask({ kind: 'tcp', host, port }) as Promise<Server>;
  }

  bind(port: number, host: string): Promise<UdpSocket> {
    return this.ask({ kind: 'udp', host, port }) as Promise<UdpSocket>;
  }

  /** Gives a URL on our own loopback that leads to this one on the namespace's. */
  async expose(url: string): Promise<string> {
    const { protocol, port } = new URL(url);
    const server = createServer();
    await once(server.listen(0, '127.0.0.1'), 'listening');
    const outer = (server.address() as AddressInfo).port;
    await this.ask({ kind: 'relay', host: '127.0.0.1', port: Number(port) }, server);
    server.close();
    return `${protocol}//127.0.0.1:${outer}`;
  }

  close(): void {
    this.keeper.disconnect();
  }

  private ask(request: object, handle?: SendHandle): Promise<unknown> {
    return this.turns.run('keeper', async () => {
      this.keeper.send(request, handle);
      return ((await once(this.keeper, 'message')) as unknown[])[1];
    });
  }
}
