import { createHmac } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import type { Environment } from '@offshoot/assets';
import { DURABLE_REDIS, natsAuthorization, nodeUser, SERVICES } from '@offshoot/cluster-config';
import { clearAbandonedNode } from './clear-node';
import type { Home } from './home';
import { findServer, findService, serverVersion } from './programs';
import { CLIENT_USER, gatewayUrl, LOOPBACK, natsUrl, type StackSettings } from './settings';
import { ownStoreUrl } from './store-choice';

/** The order of a stop. Each stage needs the later ones while it drains. */
export const STAGES = ['gateway', 'nodes', 'services', 'servers'] as const;
export type Stage = (typeof STAGES)[number];

export interface Launch {
  command: string;
  args: string[];
  cwd: string;
  env: Environment;
}

/** One process of the stack. */
export interface Part {
  name: string;
  stage: Stage;
  /** Finds the program and writes its configuration. A stop works without either. */
  prepare(): Launch;
  /** Ends what its process may have left running. */
  clear?(): Promise<void>;
  /** For NATS and Redis. A service reports its readiness and URL over IPC. */
  server?: { url: string; readyLine: string; stopSignal: NodeJS.Signals };
}

/** What the stack decides for each service itself, and what is meant for clients. */
const OWN_VARIABLES =
  /^(E2B_.*|OFFSHOOT_(URL|API_KEY|SECRETS_KEY|NATS_.*|REDIS_URL|CLUSTER_TOKEN|HOST|PORT|PROXY_PORT|ADVERTISE_.*|TLS_.*|NODE_ID|NODE_DIR|STORE_URL|IMAGE_CACHE_DIR))$/;
/** For the services that use the object store, and no others. */
const STORE_VARIABLES = /^(AWS_|OFFSHOOT_S3_)/;
const PATH_VARIABLES =
  /^(DOCKER_CONFIG|NODE_EXTRA_CA_CERTS|OFFSHOOT_(HOME|CACHE|RECIPES|PROXY_TLS_.*|FIRECRACKER|PROGRAM_.*))$/;

/** The user's environment, fit for a process that runs in another folder. */
export function inheritedEnvironment(env: Environment): Environment {
  return Object.fromEntries(
    Object.entries(env)
      .filter(([name]) => !OWN_VARIABLES.test(name))
      .map(([name, value]) => [
        name,
        value?.trim() && PATH_VARIABLES.test(name) ? resolve(value) : value,
      ]),
  );
}

const natsPassword = ({ natsServicesPassword }: StackSettings, user: string) =>
  createHmac('sha256', natsServicesPassword).update(user).digest('hex');

export function natsConfig(settings: StackSettings, [major, minor]: readonly number[]): string {
  const knowsSync = (major ?? 0) > 2 || (major === 2 && (minor ?? 0) >= 10);
  const users = [
    ...SERVICES.filter((name) => name !== 'vm-host'),
    ...nodeIds(settings).map(nodeUser),
  ];
  const passwords = Object.fromEntries(users.map((user) => [user, natsPassword(settings, user)]));
  const config = {
    listen: `${LOOPBACK}:${settings.ports.nats}`,
    jetstream: { store_dir: '.', ...(knowsSync && { sync_interval: 'always' }) },
    authorization: natsAuthorization({ ...passwords, [CLIENT_USER]: settings.natsClientPassword }),
  };
  return JSON.stringify(config, null, 2);
}

const redisConfig = ({ ports, redisPassword }: StackSettings) =>
  [
    `bind ${LOOPBACK}`,
    `port ${ports.redis}`,
    `requirepass ${redisPassword}`,
    ...DURABLE_REDIS,
  ].join('\n');

/** A server runs in its own folder with relative paths, so the home's name needs no quoting. */
function serverLaunch(cwd: string, command: string, args: string[], config: string): Launch {
  mkdirSync(cwd, { recursive: true, mode: 0o700 });
  writeFileSync(join(cwd, 'server.conf'), `${config}\n`, { mode: 0o600 });
  return { command, args: [...args, './server.conf'], cwd, env: {} };
}

export const nodeIds = ({ nodes }: StackSettings) =>
  Array.from({ length: nodes }, (_, index) => `node-${index + 1}`);
export const nodePartName = (nodeId: string) => nodeId.replace('node', 'vm-host');

/** Every replica gives out links to the proxy, which only the first one serves. */
function proxyUrl({ ports }: StackSettings, env: Environment): string | undefined {
  const scheme = env.OFFSHOOT_PROXY_TLS_CERT?.trim() ? 'https' : 'http';
  const own = ports.proxy === undefined ? undefined : `${scheme}://localhost:${ports.proxy}`;
  return env.OFFSHOOT_PROXY_URL?.trim() || own;
}

/** Every process of a stack, each with its own secrets and no others. */
export function planStack(home: Home, settings: StackSettings, env: Environment): Part[] {
  const { ports } = settings;
  const inherited = Object.entries(inheritedEnvironment(env));
  const common = {
    ...Object.fromEntries(inherited.filter(([name]) => !STORE_VARIABLES.test(name))),
    OFFSHOOT_HOST: LOOPBACK,
    OFFSHOOT_NATS_URL: natsUrl(settings),
  };
  const login = (user: string) => ({
    OFFSHOOT_NATS_USER: user,
    OFFSHOOT_NATS_PASSWORD: natsPassword(settings, user),
  });
  const redis = {
    OFFSHOOT_REDIS_URL: `redis://:${settings.redisPassword}@${LOOPBACK}:${ports.redis}`,
  };
  const cluster = { OFFSHOOT_CLUSTER_TOKEN: settings.clusterToken };
  const store = {
    ...Object.fromEntries(inherited.filter(([name]) => STORE_VARIABLES.test(name))),
    OFFSHOOT_STORE_URL: settings.store?.url ?? ownStoreUrl(home),
    OFFSHOOT_S3_ENDPOINT: settings.store?.endpoint,
  };
  const service = (bundle: string, stage: Stage, own: Environment, name = bundle): Part => ({
    name,
    stage,
    prepare: () => ({
      command: process.execPath,
      args: [findService(bundle, env)],
      cwd: home.dir,
      env: { ...common, ...login(bundle), ...own },
    }),
  });
  /** The parts `scheduler`, `scheduler-2`, and so on. */
  const replicas = (bundle: string, stage: Stage, own: (name: string) => Environment) =>
    Array.from({ length: settings.replicas }, (_, index) => {
      const name = index === 0 ? bundle : `${bundle}-${index + 1}`;
      return service(bundle, stage, own(name), name);
    });
  return [
    {
      name: 'nats',
      stage: 'servers',
      // On SIGTERM some versions exit with code 1.
      server: { url: natsUrl(settings), readyLine: 'Server is ready', stopSignal: 'SIGINT' },
      prepare() {
        const program = findServer('nats-server');
        const config = natsConfig(settings, serverVersion(program));
        return serverLaunch(home.path('nats'), program, ['-c'], config);
      },
    },
    {
      name: 'redis',
      stage: 'servers',
      server: {
        url: `redis://${LOOPBACK}:${ports.redis}`,
        readyLine: 'Ready to accept connections',
        stopSignal: 'SIGTERM',
      },
      prepare: () =>
        serverLaunch(home.path('redis'), findServer('redis-server'), [], redisConfig(settings)),
    },
    ...replicas('gateway', 'gateway', (name) => ({
      ...redis,
      ...cluster,
      OFFSHOOT_API_KEY: settings.apiKey,
      OFFSHOOT_SECRETS_KEY: settings.secretsKey,
      OFFSHOOT_PUBLIC_URL: env.OFFSHOOT_PUBLIC_URL?.trim() || gatewayUrl(settings),
      OFFSHOOT_PROXY_URL: proxyUrl(settings, env),
      ...(name === 'gateway' && {
        OFFSHOOT_PORT: String(ports.gateway),
        OFFSHOOT_PROXY_PORT: ports.proxy?.toString(),
      }),
    })),
    ...replicas('scheduler', 'services', () => ({
      ...redis,
      OFFSHOOT_CLUSTER_NODES: env.OFFSHOOT_CLUSTER_NODES ?? String(settings.nodes),
    })),
    ...replicas('snapshot-store', 'services', () => ({ ...redis, ...cluster, ...store })),
    ...replicas('image-cache', 'services', (name) => ({
      ...redis,
      ...cluster,
      ...store,
      OFFSHOOT_IMAGE_CACHE_DIR: home.path(name),
    })),
    ...replicas('metering', 'services', () => ({})),
    ...nodeIds(settings).map((id) => ({
      ...service(
        'vm-host',
        'nodes',
        {
          ...cluster,
          ...login(nodeUser(id)),
          OFFSHOOT_NODE_ID: id,
          OFFSHOOT_NODE_DIR: home.path('nodes', id),
        },
        nodePartName(id),
      ),
      clear: () => clearAbandonedNode(home.path('nodes', id), env),
    })),
  ];
}
