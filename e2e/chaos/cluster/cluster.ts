import { mkdirSync, readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { parseEnv } from 'node:util';
import { cacheDir, checkoutRoot } from '@offshoot/assets';
import { initCluster } from '@offshoot/cluster-config';
import { findProgram, TIMEOUT_SCALE } from '@offshoot/testing';
import { Bucket } from './bucket';
import { Daemon, type DaemonSpec } from './daemon';
import { Disk, type DiskKind } from './disk';
import { addressOf, CONTROL_ADDRESS, NATS_ADDRESS, Network } from './network';
import { Node } from './node';
import { run } from './shell';

export const SERVICES = [
  'gateway',
  'scheduler',
  'snapshot-store',
  'image-cache',
  'metering',
] as const;
export const SERVERS = ['nats', 'redis', 's3'] as const;
export type Service = (typeof SERVICES)[number];
export type Server = (typeof SERVERS)[number];
export const SLOTS = [1, 2, 3];
export const REPLICAS = [0, 1];

const NODE_DISK_MIB = 2048;
const CONTROL_DISKS_MIB = { store: 4096, redis: 512, cache: 2048 };
type ControlDisk = keyof typeof CONTROL_DISKS_MIB;
const PORTS = { nats: 4222, redis: 6379, s3: 9000, node: 7800 };
const PROBE_TIMEOUT_MS = 2000;

const portOf = (service: Service, replica: number) =>
  7700 + 10 * SERVICES.indexOf(service) + replica;

const nodeIdOf = (slot: number, generation: number) => `node-${slot}-${generation}`;

export interface ClusterOptions {
  dir: string;
  /** How many nodes may be replaced. NATS knows their users from the start. */
  replacements: number;
  /** Settings for every service. */
  env: Record<string, string>;
  onCrash(how: string): void;
}

const answersOk = (url: string) =>
  fetch(url, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) }).then(
    async (response) => (await response.arrayBuffer(), response.ok),
    () => false,
  );

const accepts = (host: string, port: number) =>
  new Promise<boolean>((resolve) => {
    const socket = connect(port, host, () => (socket.destroy(), resolve(true)));
    socket.on('error', () => resolve(false));
  });

/** NATS, Redis, MinIO, two replicas of each service, and three nodes. */
export class Cluster {
  readonly bucket = new Bucket(`http://${CONTROL_ADDRESS}:${PORTS.s3}`);
  readonly gatewayUrls = REPLICAS.map((n) => `http://${CONTROL_ADDRESS}:${portOf('gateway', n)}`);
  /** Those that were lost are in it too. */
  readonly everyNode: Node[] = [];
  private readonly daemons = new Map<string, Daemon[]>();

  private constructor(
    private readonly options: ClusterOptions,
    readonly network: Network,
    readonly disks: Record<ControlDisk, Disk>,
  ) {}

  /** Needs namespaces of its own, whose end is the only way to stop it. */
  static async start(options: ClusterOptions): Promise<Cluster> {
    const work = join(options.dir, 'work');
    mkdirSync(work);
    const kind = await Disk.probe(join(work, 'probe'));
    const mounted = async (name: ControlDisk) => {
      const disk = await Disk.create(kind, join(work, name), CONTROL_DISKS_MIB[name]);
      await disk.mount();
      return disk;
    };
    const cluster = new Cluster(options, await Network.create(join(work, 'router')), {
      store: await mounted('store'),
      // Redis's folder.
      redis: await mounted('redis'),
      cache: await mounted('cache'),
    });
    await cluster.configure();
    await cluster.startServers();
    await cluster.startServices();
    for (const slot of SLOTS) await cluster.addNode(slot, true);
    await Promise.all(cluster.nodes.map((node) => node.boot()));
    return cluster;
  }

  get diskKind(): DiskKind {
    return this.disks.store.kind;
  }

  get nodes(): Node[] {
    return SLOTS.map((slot) => this.node(slot));
  }

  node(slot: number): Node {
    const node = this.everyNode.findLast(({ spec }) => spec.slot === slot);
    if (!node) throw new Error(`there is no node in slot ${slot}`);
    return node;
  }

  replicas(name: Service | Server): Daemon[] {
    return this.daemons.get(name) ?? [];
  }

  imageCacheDir(replica: number): string {
    return join(this.disks.cache.dir, `${replica + 1}`);
  }

  /** What the generator wrote for a service, for `vm-host.ID` or for `client`. */
  settingsOf(party: string): Record<string, string | undefined> {
    return { ...parseEnv(readFileSync(this.path('config', party, 'env'), 'utf8')) };
  }

  /** Puts a machine with an empty disk in a slot. It is not booted. */
  async addNode(slot: number, underNewId: boolean): Promise<Node> {
    const earlier = this.everyNode.filter(({ spec }) => spec.slot === slot);
    const id = underNewId ? nodeIdOf(slot, earlier.length) : this.node(slot).id;
    const diskDir = this.path(`disk-${this.everyNode.length + 1}`);
    const node = new Node({
      id,
      slot,
      disk: await Disk.create(this.diskKind, diskDir, NODE_DISK_MIB),
      otherDisks: Object.values(this.disks),
      network: this.network,
      cgroupList: join(this.options.dir, 'cgroups'),
      vmHost: (nodeDir) =>
        this.service(id, 'vm-host', `vm-host.${id}`, addressOf(slot), PORTS.node, {
          OFFSHOOT_NODE_DIR: nodeDir,
        }),
    });
    this.everyNode.push(node);
    return node;
  }

  private async configure(): Promise<void> {
    const length = this.options.replacements + 1;
    const nodes = SLOTS.flatMap((slot) =>
      Array.from({ length }, (_, n) => `${nodeIdOf(slot, n)}=${addressOf(slot)}`),
    );
    const dir = this.path('config');
    await initCluster(dir, {
      nodes,
      nats: [`${NATS_ADDRESS}:${PORTS.nats}`],
      redis: `${CONTROL_ADDRESS}:${PORTS.redis}`,
      gateway: `${CONTROL_ADDRESS}:${portOf('gateway', 0)}`,
      prefix: dir,
      tls: false,
    });
  }

  private async startServers(): Promise<void> {
    const minio = findProgram('minio');
    if (!minio) throw new Error('MinIO is missing: run `npm run setup -- --tests`');
    const isOld = /v2\.9\./.test(await run('nats-server', '--version'));
    const natsConfig = this.path('config/nats', isOld ? 'server-2.9.conf' : 'server.conf');
    const { endpoint, credentials } = this.bucket;
    const specs: Record<Server, Pick<DaemonSpec, 'argv' | 'env' | 'isReady'>> = {
      nats: {
        argv: ['nats-server', '-c', natsConfig],
        env: {},
        isReady: () => accepts(NATS_ADDRESS, PORTS.nats),
      },
      redis: {
        argv: ['redis-server', this.path('config/redis/server.conf')],
        env: {},
        isReady: () => accepts(CONTROL_ADDRESS, PORTS.redis),
      },
      s3: {
        argv: [
          minio,
          'server',
          `--address=${new URL(endpoint).host}`,
          `${this.disks.store.dir}/s3`,
        ],
        env: {
          HOME: this.path('s3'),
          MINIO_ROOT_USER: credentials.accessKeyId,
          MINIO_ROOT_PASSWORD: credentials.secretAccessKey,
          MINIO_UPDATE: 'off',
          MINIO_BROWSER: 'off',
          MINIO_CALLHOME_ENABLE: 'off',
          MINIO_CI_CD: 'on',
        },
        isReady: () => answersOk(`${endpoint}/minio/health/cluster`),
      },
    };
    for (const name of SERVERS) this.daemons.set(name, [new Daemon(this.spec(name, specs[name]))]);
    await this.startAll(SERVERS);
    await this.bucket.create();
  }

  private async startServices(): Promise<void> {
    for (const name of SERVICES) {
      const usesStore = name === 'snapshot-store' || name === 'image-cache';
      const specs = REPLICAS.map((n) =>
        this.service(`${name}-${n + 1}`, name, name, CONTROL_ADDRESS, portOf(name, n), {
          ...(usesStore && this.bucket.env),
          ...(name === 'image-cache' && { OFFSHOOT_IMAGE_CACHE_DIR: this.imageCacheDir(n) }),
        }),
      );
      this.daemons.set(
        name,
        specs.map((spec) => new Daemon(spec)),
      );
    }
    await this.startAll(SERVICES);
  }

  private async startAll(names: readonly (Service | Server)[]): Promise<void> {
    await Promise.all(names.flatMap((name) => this.replicas(name)).map((each) => each.start()));
  }

  private service(
    name: string,
    bundle: string,
    party: string,
    host: string,
    port: number,
    own: Record<string, string>,
  ): DaemonSpec {
    const { OFFSHOOT_VMM, OFFSHOOT_FRONT_END, OFFSHOOT_FIRECRACKER, OFFSHOOT_LOG_LEVEL } =
      process.env;
    return this.spec(name, {
      argv: [process.execPath, join(checkoutRoot(), 'dist', `${bundle}.js`)],
      env: {
        OFFSHOOT_VMM,
        OFFSHOOT_FRONT_END,
        OFFSHOOT_FIRECRACKER,
        OFFSHOOT_LOG_LEVEL,
        ...this.settingsOf(party),
        ...this.options.env,
        ...own,
        OFFSHOOT_CACHE: cacheDir(),
        OFFSHOOT_TIMEOUT_SCALE: `${TIMEOUT_SCALE}`,
        OFFSHOOT_ADVERTISE_HOST: host,
        OFFSHOOT_PORT: `${port}`,
      },
      isReady: () => answersOk(`http://${host}:${port}/readyz`),
    });
  }

  private spec(name: string, own: Pick<DaemonSpec, 'argv' | 'env' | 'isReady'>): DaemonSpec {
    const cwd = this.path(name);
    mkdirSync(cwd, { recursive: true });
    return {
      ...own,
      name,
      cwd,
      env: { PATH: process.env.PATH, ...own.env },
      logFile: join(this.options.dir, 'logs', `${name}.log`),
      onCrash: (how) => this.options.onCrash(how),
    };
  }

  private path(...parts: string[]): string {
    return join(this.options.dir, 'work', ...parts);
  }
}
