import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { Bus } from '@offshoot/bus';
import {
  api,
  forwarded,
  randomId,
  type OwnedBy,
  type RequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { openRedis, type Redis } from '@offshoot/redis';
import { createLogger } from '@offshoot/telemetry';
import { startNats } from '../nats';
import { startRedis } from '../redis';
import type { TestServer } from '../server';
import { FakeCatalogue } from './fake-catalogue';
import { FakeNode, type FakeNodeOptions } from './fake-node';

const LOG_TAIL_CHARS = 100_000;
const log = createLogger('simulation', 'fatal');

export interface SchedulerReplica {
  /** The end of what it has logged. */
  log: string;
  signal(name: NodeJS.Signals): void;
  /** Ends it as a crash would. */
  kill(): Promise<void>;
}

const connect = ({ url }: TestServer) =>
  Bus.connect({ url, name: 'simulation', timeoutScale: 1, log });

/** Real scheduler processes on a real NATS and Redis, among fake nodes and a fake snapshot-store. */
export class Simulation {
  readonly catalogue: FakeCatalogue;
  readonly replicas = new Set<SchedulerReplica>();
  readonly nodes: FakeNode[] = [];

  private constructor(
    readonly servers: { nats: TestServer; redis: TestServer },
    readonly bus: Bus,
    readonly redis: Redis,
    private readonly env: NodeJS.ProcessEnv,
  ) {
    this.catalogue = new FakeCatalogue(bus);
  }

  /** With no replica and no node yet. `env` has the replicas' settings. */
  static async open(env: NodeJS.ProcessEnv = {}): Promise<Simulation> {
    const [nats, redis] = await Promise.all([startNats(), startRedis()]);
    const client = await openRedis(redis.url, 10, log);
    return new Simulation({ nats, redis }, await connect(nats), client, env);
  }

  /** Resolves once it serves, and rejects with its log if it ends first. */
  async addReplica(): Promise<SchedulerReplica> {
    const { nats, redis } = this.servers;
    const child = spawn(process.execPath, [join(checkoutRoot(), 'dist/scheduler.js')], {
      env: { OFFSHOOT_NATS_URL: nats.url, OFFSHOOT_REDIS_URL: redis.url, ...this.env },
      stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
    });
    const closed = once(child, 'close').finally(() => this.replicas.delete(replica));
    const replica: SchedulerReplica = {
      log: '',
      signal: (name) => void child.kill(name),
      kill: async () => void (child.kill('SIGKILL'), await closed),
    };
    this.replicas.add(replica);
    for (const stream of [child.stdout, child.stderr]) {
      stream?.on('data', (text) => (replica.log = `${replica.log}${text}`.slice(-LOG_TAIL_CHARS)));
    }
    const ready = await Promise.race([
      once(child, 'message').then(() => true),
      closed.then(() => false),
    ]);
    if (!ready) throw new Error(`the scheduler exited with ${child.exitCode}: ${replica.log}`);
    return replica;
  }

  /** A node that has not joined yet. */
  makeNode(options: FakeNodeOptions = {}): FakeNode {
    const node = new FakeNode(`node-${this.nodes.length + 1}`, this.catalogue, options);
    this.nodes.push(node);
    return node;
  }

  /** Has a node join, or join again, on a connection of its own. */
  async join(node: FakeNode): Promise<FakeNode> {
    await node.join(await connect(this.servers.nats));
    return node;
  }

  addNode(options?: FakeNodeOptions): Promise<FakeNode> {
    return this.join(this.makeNode(options));
  }

  /** A public operation, as the gateway forwards it. A retry gives the same `operationId`. */
  async call<Name extends OwnedBy<'scheduler'>>(
    name: Name,
    request: RequestOf<Name>,
    operationId = randomId(),
  ): Promise<ResultOf<Name>> {
    const caller = { project: 'default', operationId };
    const parsed: unknown = api[name].request.parse(request);
    return (await this.bus.call(forwarded[name], { caller, request: parsed })) as ResultOf<Name>;
  }

  async close(): Promise<void> {
    await Promise.all([...this.replicas].map((replica) => replica.kill()));
    await Promise.all(this.nodes.map((node) => node.leave()));
    if (!this.bus.nats.isClosed()) await this.bus.nats.close();
    this.redis.disconnect();
    await Promise.all(Object.values(this.servers).map((server) => server.stop()));
  }
}
