import { createHash, hash } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Bus } from '@offshoot/bus';
import {
  api,
  blobKey,
  forwarded,
  imageCacheCalls,
  OffshootError,
  parseRequest,
  randomId,
  schedulerCalls,
  snapshotStoreCalls as calls,
  vmHostCalls,
  type BlobRef,
  type OwnedBy,
  type PortableSnapshot,
  type RequestOf,
  type ResultOf,
  type SnapshotOrigin,
} from '@offshoot/contracts';
import { openObjectStore, type ObjectStore } from '@offshoot/object-store';
import { openRedis, type Redis } from '@offshoot/redis';
import { createLogger } from '@offshoot/telemetry';
import {
  fakeImage,
  fakeManifest,
  fakeSandbox,
  startNats,
  startRedis,
  startS3,
  TIMEOUT_SCALE,
  waitFor,
} from '@offshoot/testing';
import { afterAll, beforeAll, onTestFinished } from 'vitest';
import { PREFIX } from './redis-index';
import { partsOf, startSnapshotStore } from './service';

export const HOUR_MS = 3600_000;
export const OPTIONS = {
  clusterToken: 'the-cluster-token',
  timeoutScale: TIMEOUT_SCALE,
  parallelUploads: 2,
  graceMs: HOUR_MS,
  silentMs: 24 * HOUR_MS,
  bootUnusedMs: 100 * HOUR_MS,
  collectEveryMs: 10_000 * HOUR_MS,
};
const log = createLogger('test', 'fatal');
const forever = new Promise<never>(() => undefined);
const contents = new Map<string, Buffer>();

/** A blob that every fake node can serve. */
export function blobOf(content: string | Buffer): BlobRef {
  const bytes = Buffer.from(content);
  const digest = `sha256:${hash('sha256', bytes)}`;
  contents.set(digest, bytes);
  return { digest, sizeBytes: bytes.length };
}

export const layerOf = ({ digest, sizeBytes }: BlobRef) => ({
  id: digest.slice(-20),
  digest,
  fileBytes: sizeBytes,
});

const ofSandbox = { project: 'default', sandboxId: 'sandbox', epoch: 1 };
export const named = (name: string, project = 'default'): SnapshotOrigin => ({
  kind: 'named',
  ...ofSandbox,
  project,
  name,
});
export const pause = (epoch: number, sandboxId = 'sandbox'): SnapshotOrigin => ({
  kind: 'pause',
  ...ofSandbox,
  sandboxId,
  epoch,
});
export const portable = (
  id: string,
  origin: SnapshotOrigin,
  blobs = [blobOf(id)],
  nodeId = 'node-1',
): PortableSnapshot => ({
  manifest: fakeManifest({ id, origin, nodeId, disk: blobs.map(layerOf) }),
  deviceState: 'AAAA',
});

/** Stands in for a vm-host. */
export class FakeNode {
  /** Set, it answers nothing, and the scheduler says that it has been down since then. */
  silentSince: string | null = null;
  readonly dropped = new Set<string>();
  /** For each digest, when it was let go. */
  readonly holds = new Map<string, number>();
}

export interface Replica {
  /** Runs before and after each request to the store, and before each to Redis. It may wait. */
  onStep: (step: string) => unknown;
  /** Its connections close, and nothing that it had begun goes any further. */
  crash(): Promise<void>;
}

/** Replicas of snapshot-store in this process, on real servers, among fakes of the other services. */
export class Rig {
  readonly nodes = { 'node-1': new FakeNode(), 'node-2': new FakeNode() };
  readonly replicas: Replica[] = [];
  readonly builtIn = blobOf('built in');
  readonly imports: unknown[] = [];
  /** The ranges that nodes were asked for. */
  readonly reads: string[] = [];
  /** What the fake scheduler has discarded at a review. */
  needless: (id: string, all: { stored: boolean; manifest: { id: string } }[]) => boolean = () =>
    false;
  reviewAgain = false;
  listed = Object.keys(this.nodes);
  respond = (response: ServerResponse, bytes: Buffer): unknown => response.end(bytes);
  url = '';
  /** Added to Redis's clock as the replicas' scripts read it. */
  private skewMs = 0;

  constructor(
    private readonly urls: { nats: string; redis: string },
    readonly store: ObjectStore,
    readonly bus: Bus,
    readonly redis: Redis,
  ) {}

  nowMs = () => Date.now() + this.skewMs;
  pass = (ms: number) => void (this.skewMs += ms);
  call: Bus['call'] = (...args) => this.bus.call(...args);
  has = async ({ digest }: BlobRef) => (await this.store.size(blobKey(digest))) !== null;
  /** Writes a blob as image-cache does. */
  put = ({ digest }: BlobRef) => this.store.put(blobKey(digest), contents.get(digest) as Buffer);
  upload = (blob: BlobRef) => this.call(calls.upload, { blob, url: this.url });
  collect = () => this.operate('store.collect', {});
  status = () => this.operate('store.status', {});

  async operate<Name extends OwnedBy<'snapshot-store'>>(
    name: Name,
    request: RequestOf<Name>,
    { project = 'default', operationId = randomId() } = {},
  ): Promise<ResultOf<Name>> {
    const sent = {
      caller: { project, operationId },
      request: parseRequest(api[name].request, request),
    };
    return (await this.call(forwarded[name], sent)) as ResultOf<Name>;
  }

  /** Takes a snapshot all the way to the store, as a node does. */
  async publish(snapshot: PortableSnapshot): Promise<void> {
    await this.call(calls.commit, snapshot.manifest);
    for (const { digest = '', fileBytes } of snapshot.manifest.disk) {
      await this.upload({ digest, sizeBytes: fileBytes });
    }
    const { missing } = await this.call(calls.complete, snapshot);
    if (missing.length > 0) throw new Error(`the store lacks ${missing.join(', ')}`);
  }

  /** Two rounds, with the grace period between them. Any earlier lease has ended by the first. */
  async collectFully(): Promise<ResultOf<'store.collect'>> {
    this.pass(OPTIONS.graceMs + 1000);
    await this.collect();
    this.pass(OPTIONS.graceMs + 1000);
    return this.collect();
  }

  async addReplica(): Promise<Replica> {
    let crashed = false;
    const step = async (name: string) => {
      if (!crashed) await replica.onStep(name);
      if (crashed) await forever;
    };
    const bus = await connect(this.urls.nats);
    const redis = await openRedis(this.urls.redis, TIMEOUT_SCALE, log);
    const connections = [redis];
    const replica: Replica = {
      onStep: () => undefined,
      crash: async () => {
        if (crashed) return;
        crashed = true;
        void running.then(({ stop }) => stop());
        for (const each of connections) each.disconnect();
        await bus.drain(0);
        await bus.close();
      },
    };
    const duplicate = redis.duplicate.bind(redis);
    redis.duplicate = () => connections[connections.push(duplicate()) - 1] as Redis;
    this.watchScripts(redis, step);
    const store = watchStore(this.store, step);
    store.abortStaleUploads = (ms) => this.store.abortStaleUploads(Math.max(0, ms - this.skewMs));
    const running = startSnapshotStore(partsOf({ store, redis, bus, log, options: OPTIONS }));
    onTestFinished(() => replica.crash());
    await running;
    await bus.nats.flush();
    this.replicas.push(replica);
    return replica;
  }

  /** As if the locks and turns of crashed replicas had run out. */
  async expireTurns(): Promise<void> {
    for (const key of await this.redis.keys(`${PREFIX}lock:*`)) await this.redis.del(key);
    this.pass(60_000 * TIMEOUT_SCALE);
  }

  async serveFakes(): Promise<void> {
    const { bus } = this;
    const base = { name: 'base', image: fakeImage({ layers: [this.builtIn] }) };
    bus.serve(imageCacheCalls.builtIn, () => [base]);
    bus.serve(imageCacheCalls.import, (request) => {
      this.imports.push(request);
      const diskBytes = Math.min(request.diskMib ?? 8192, 8192) * 2 ** 20;
      return fakeImage({ diskBytes, manifestDigest: blobOf('manifest').digest });
    });
    bus.serve(schedulerCalls.review, ({ sandboxId, snapshots }) => ({
      sandbox: fakeSandbox({ id: sandboxId, state: 'paused' }),
      discard: snapshots
        .map((each) => each.manifest.id)
        .filter((id) => this.needless(id, snapshots)),
      again: this.reviewAgain,
    }));
    const nodes = Object.entries(this.nodes);
    bus.serve(schedulerCalls.nodes, () =>
      nodes
        .filter(([id]) => this.listed.includes(id))
        .map(([id, { silentSince }]) => ({ id, silentSince })),
    );
    for (const [id, node] of nodes) this.serveNode(id, node);

    const server = createServer(({ url = '', headers }, response) => {
      const bytes = contents.get(/sha256:\w+/.exec(url)?.[0] ?? '');
      const [from = 0, to = 0] = (headers.range?.match(/\d+/g) ?? []).map(Number);
      if (!bytes || headers.authorization !== `Bearer ${OPTIONS.clusterToken}`) {
        const error = new OffshootError('not_found', 'the node has no such blob').toBody();
        return void response.writeHead(404).end(JSON.stringify({ error }));
      }
      this.reads.push(`${from}-${to}`);
      response.writeHead(206, { 'content-range': `bytes ${from}-${to}/${bytes.length}` });
      this.respond(response, bytes.subarray(from, to + 1));
    }).listen(0, '127.0.0.1');
    await once(server, 'listening');
    onTestFinished(() => server.close().closeAllConnections());
    this.url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    await bus.nats.flush();
  }

  private serveNode(id: string, node: FakeNode): void {
    const requireUp = () => {
      if (node.silentSince) throw new OffshootError('unavailable', `node ${id} is not running`);
    };
    const drop = ({ snapshotId }: { snapshotId: string }) => {
      requireUp();
      node.dropped.add(snapshotId);
      return {};
    };
    const holdings = ({ withinMs, after = '' }: { withinMs: number; after?: string }) => {
      requireUp();
      const rest = [...node.holds]
        .filter(([digest, untilMs]) => digest > after && untilMs >= this.nowMs() - withinMs)
        .map(([digest]) => digest);
      return { digests: rest.sort().slice(0, 2), more: rest.length > 2 };
    };
    this.bus.serve(vmHostCalls.drop, drop, id);
    this.bus.serve(vmHostCalls.holdings, holdings, id);
  }

  /** Gives each script the rig's clock, by one more argument. */
  private watchScripts(redis: Redis, step: (name: string) => Promise<void>): void {
    const send = redis.call.bind(redis) as (name: string, args: unknown[]) => Promise<unknown>;
    const sources = new Map<string, string>();
    const call = async (name: string, [script = '', ...args]: string[]) => {
      if (name === 'EVAL') sources.set(createHash('sha1').update(script).digest('hex'), script);
      const source = name === 'EVAL' ? script : sources.get(script);
      if (!source) throw new Error('NOSCRIPT');
      const isPoll = ['reviews', 'erasures', 'dropping'].includes(args[2] ?? '');
      await step(isPoll ? 'poll' : 'script');
      const skewed = source.replace('local now = ', 'local now = table.remove(ARGV) + ');
      return send('EVAL', [skewed, ...args, this.skewMs]);
    };
    Object.assign(redis, { call });
  }
}

function watchStore(store: ObjectStore, step: (name: string) => Promise<void>): ObjectStore {
  const watched = Object.create(store) as ObjectStore;
  for (const method of ['put', 'putFrom', 'get', 'size', 'delete', 'list'] as const) {
    const real = store[method].bind(store) as (...args: unknown[]) => Promise<unknown>;
    const call = async (key: string, ...rest: unknown[]) => {
      await step(`before ${method} ${key}`);
      // A stall that begins just after the last look at the signal sends the request all the same.
      const result = await (method === 'delete' ? real(key) : real(key, ...rest));
      await step(`after ${method} ${key}`);
      return result;
    };
    Object.assign(watched, { [method]: call });
  }
  return watched;
}

const connect = (url: string) =>
  Bus.connect({ url, name: 'test', timeoutScale: TIMEOUT_SCALE, log });

/** Starts the servers for a test file. Each rig then has an empty Redis and bucket folder. */
export function useServers() {
  const start = () => Promise.all([startNats(), startRedis(), startS3()]);
  let servers: Awaited<ReturnType<typeof start>>;
  beforeAll(async () => void (servers = await start()));
  afterAll(() => Promise.all(servers.map((each) => each.stop())));

  async function openRig(replicas = 2): Promise<Rig> {
    const [nats, redis, s3] = servers;
    const store = openObjectStore({ ...s3.env, OFFSHOOT_STORE_URL: `${s3.url}/${randomId()}` });
    const [bus, client] = [await connect(nats.url), await openRedis(redis.url, TIMEOUT_SCALE, log)];
    onTestFinished(() => bus.close().then(() => client.disconnect()));
    await client.flushall();
    const rig = new Rig({ nats: nats.url, redis: redis.url }, store, bus, client);
    await rig.serveFakes();
    for (let made = 0; made < replicas; made++) await rig.addReplica();
    if (replicas > 0) await waitFor(rig.status);
    return rig;
  }
  return { openRig, redis: () => servers[1], s3: () => servers[2] };
}

/** Holds replicas at the first step that matches, until `release`. */
export function holdAt(replicas: Replica[], step: RegExp) {
  let release!: () => void;
  const released = new Promise<void>((resolve) => (release = resolve));
  const reached = new Promise<Replica>((resolve) => {
    for (const replica of replicas) {
      replica.onStep = (name) => {
        if (!step.test(name)) return undefined;
        for (const each of replicas) each.onStep = () => undefined;
        resolve(replica);
        return released;
      };
    }
  });
  return { reached, release };
}
