import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import {
  createServer,
  type IncomingMessage,
  type RequestListener,
  type ServerResponse,
} from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as dns from 'dns-packet';
import { Namespace } from '@offshoot/testing';

/** From the ranges for documentation. They exist only in the test's namespaces. */
export const AT = {
  host: '203.0.113.2',
  dns: '203.0.113.53',
  api: '203.0.113.10',
  other: '203.0.113.11',
  far: '198.51.100.7',
  private: '10.1.2.3',
  mirror: '10.9.0.1',
  closed: '198.51.100.200',
};
export const ECHO_PORT = 7000;

const NAMES: Record<string, string> = {
  'api.test': AT.api,
  'v2.api.test': AT.api,
  'other.test': AT.other,
  'forged.test': AT.api,
  'rebound.api.test': AT.private,
};
const CERTIFIED = Object.keys(NAMES).filter((name) => name !== 'forged.test');

/** Two namespaces and no route beyond them: a node's host, and all that its guests take for the internet. */
export class Internet {
  /** The names that its DNS server was asked for, and the requests that its web servers got. */
  readonly questions: string[] = [];
  readonly requests: { secure: boolean; from?: string; headers: IncomingMessage['headers'] }[] = [];
  private readonly dir = mkdtempSync(join(tmpdir(), 'offshoot-internet-'));
  private readonly servers: { close(): unknown }[] = [];
  private readonly sockets = new Set<Socket>();

  private constructor(
    readonly host: Namespace,
    readonly outside: Namespace,
    private readonly sites: Map<string, RequestListener>,
  ) {}

  /** `sites` are further host names, each with what it answers. */
  static async start(sites = new Map<string, RequestListener>()): Promise<Internet> {
    const internet = new Internet(await Namespace.create(), await Namespace.create(), sites);
    const { host, outside } = internet;
    await host.sh(`ip link add wan type veth peer name wan netns ${outside.path}
      ip address add ${AT.host}/24 dev wan; ip link set wan up; ip route add default via ${AT.dns}`);
    const addresses = Object.values(AT).filter((address) => address !== AT.host);
    await outside.sh(
      `for at in ${addresses.join(' ')}; do ip address add $at/24 dev wan; done; ip link set wan up`,
    );
    await internet.serve();
    return internet;
  }

  /** The certificate of its web servers, which is its own authority. */
  get certPath(): string {
    return join(this.dir, 'cert');
  }

  /** Answers each line with itself, at every address of a namespace. */
  async echo(namespace: Namespace): Promise<void> {
    const server = await namespace.listen(ECHO_PORT);
    this.servers.push(server.on('connection', (socket: Socket) => this.keep(socket).pipe(socket)));
  }

  close(): void {
    for (const server of this.servers) server.close();
    for (const socket of this.sockets) socket.destroy();
    for (const namespace of [this.host, this.outside]) namespace.close();
    rmSync(this.dir, { recursive: true });
  }

  private keep(socket: Socket): Socket {
    this.sockets.add(socket);
    return socket.on('error', () => socket.destroy());
  }

  private async serve(): Promise<void> {
    const keyPath = join(this.dir, 'key');
    execFileSync(
      'openssl',
      [
        ...['req', '-x509', '-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256', '-nodes'],
        ...['-subj', '/CN=internet', '-keyout', keyPath, '-out', this.certPath],
        ...[
          '-addext',
          `subjectAltName=${[...CERTIFIED, ...this.sites.keys()].map((name) => `DNS:${name}`).join()}`,
        ],
      ],
      { stdio: 'pipe' },
    );
    const identity = { key: readFileSync(keyPath), cert: readFileSync(this.certPath) };
    for (const [port, web] of [
      [80, createServer()],
      [443, createSecureServer(identity)],
    ] as const) {
      web.on('request', (request: IncomingMessage, response: ServerResponse) =>
        this.answer(port === 443, request, response),
      );
      const server = await this.outside.listen(port);
      this.servers.push(
        server.on('connection', (socket: Socket) => web.emit('connection', this.keep(socket))),
      );
    }
    const udp = await this.outside.bind(53, AT.dns);
    udp.on('message', (query, { port, address }) => udp.send(this.resolve(query), port, address));
    this.servers.push(udp);
    await this.echo(this.outside);
  }

  private resolve(query: Buffer): Buffer {
    const { id, questions = [] } = dns.decode(query);
    const { name = '', type } = questions[0] ?? {};
    const data = this.sites.has(name) ? AT.api : NAMES[name.toLowerCase()];
    this.questions.push(name);
    const answers: dns.Answer[] = data && type === 'A' ? [{ type, name, data, ttl: 60 }] : [];
    return dns.encode({ type: 'response', id, flags: data ? 0 : 3, questions, answers });
  }

  /** `/bytes/N` sends that many. `/echo` shows the request's headers, as a careless server does. */
  private answer(secure: boolean, request: IncomingMessage, response: ServerResponse): void {
    const { url = '', headers, socket } = request;
    this.requests.push({ secure, from: socket.remoteAddress, headers });
    const site = this.sites.get(headers.host ?? '');
    if (site) return site(request, response);
    const hash = createHash('sha256');
    request.on('data', (bytes: Buffer) => hash.update(bytes));
    request.once('end', () => {
      if (url.startsWith('/bytes/')) return void response.end(Buffer.alloc(Number(url.slice(7))));
      if (url !== '/echo') return void response.end(url === '/sum' ? hash.digest('hex') : 'hello');
      const text = JSON.stringify(headers);
      response.setHeader('x-seen', headers.authorization ?? '');
      for (const character of text) response.write(character);
      response.end();
    });
  }
}
