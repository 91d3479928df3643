import { randomBytes, randomInt } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { clientInbox } from '@offshoot/cluster-config';
import { writeDurably } from '@offshoot/durable-fs';
import * as z from 'zod';
import type { Home } from './home';
import { chooseStore, storeChoice, type StoreChoice } from './store-choice';

export const LOOPBACK = '127.0.0.1';
export const MAX_NODES = 16;
export const MAX_REPLICAS = 4;
export const CLIENT_USER = 'client';
/** Below the range that Linux gives to outgoing connections, which could take one in a restart. */
const PORT_RANGE = [20_000, 32_000] as const;
const PORT_ATTEMPTS = 200;

const port = z.int().min(1).max(65_535);
/** Needs no quoting in a URL or in a server's configuration. */
const secret = z.string().regex(/^\w{16,}$/);

const stackSettings = z.object({
  version: z.literal(1),
  nodes: z.int().min(1).max(MAX_NODES),
  replicas: z.int().min(1).max(MAX_REPLICAS).default(1),
  store: storeChoice.optional(),
  ports: z.object({ gateway: port, nats: port, redis: port, proxy: port.optional() }),
  apiKey: secret,
  secretsKey: secret.optional(),
  clusterToken: secret,
  redisPassword: secret,
  /** Each service's own password derives from it. */
  natsServicesPassword: secret,
  natsClientPassword: secret,
});
export type StackSettings = z.infer<typeof stackSettings>;

/** What `up` was asked for. The rest stays as it was. */
export interface Wanted {
  nodes?: number;
  replicas?: number;
  port?: number;
  proxyPort?: number;
  store?: Partial<StoreChoice>;
}

/** Null if the home has never had a stack. */
export function readSettings(home: Home): StackSettings | null {
  if (!existsSync(home.settingsFile)) return null;
  const text = readFileSync(home.settingsFile, 'utf8').replace(/^\uFEFF/, '');
  try {
    return stackSettings.parse(JSON.parse(text));
  } catch (cause) {
    throw new Error(`${home.settingsFile} is not valid, or comes from a newer Offshoot`, { cause });
  }
}

function isFree(port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const server = createServer().on('error', () => resolve(false));
    server.listen(port, LOOPBACK, () => server.close(() => resolve(true)));
  });
}

async function freePort(taken: number[]): Promise<number> {
  for (let attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
    const port = randomInt(...PORT_RANGE);
    if (!taken.includes(port) && (await isFree(port))) return port;
  }
  throw new Error(`found no free port from ${PORT_RANGE.join(' to ')} on ${LOOPBACK}`);
}

export function checkNodeCount(earlier: StackSettings | null, { nodes }: Wanted): void {
  if (earlier && nodes !== undefined && nodes < earlier.nodes) {
    throw new Error(
      `this stack has ${earlier.nodes} nodes, and paused sandboxes live on their node: ` +
        `give --nodes ${earlier.nodes} or more, or use another OFFSHOOT_HOME`,
    );
  }
}

/** Decides and stores the settings of a run. Needs the home's lock, and nothing of it running. */
export async function settle(
  home: Home,
  wanted: Wanted,
  report: (message: string) => void,
): Promise<StackSettings> {
  const earlier = readSettings(home);
  checkNodeCount(earlier, wanted);
  const store = chooseStore(home, earlier, wanted.store);
  const taken: number[] = [];
  for (const port of [wanted.port, wanted.proxyPort].filter((each) => each !== undefined)) {
    if (taken.includes(port) || !(await isFree(port))) {
      throw new Error(`port ${port} on ${LOOPBACK} is in use, or closed to this user`);
    }
    taken.push(port);
  }
  const choose = async (name: keyof StackSettings['ports']) => {
    const old = earlier?.ports[name];
    const keep = old !== undefined && !taken.includes(old) && (await isFree(old));
    const port = keep ? old : await freePort([...taken, ...Object.values(earlier?.ports ?? {})]);
    if (old !== undefined && !keep) {
      report(`port ${old} is taken, so ${name} moves to ${port}: run \`offshoot env\` again`);
    }
    taken.push(port);
    return port;
  };
  const hex = () => randomBytes(20).toString('hex');
  const settings: StackSettings = {
    version: 1,
    apiKey: `e2b_${hex()}`,
    secretsKey: hex(),
    clusterToken: hex(),
    redisPassword: hex(),
    natsServicesPassword: hex(),
    natsClientPassword: hex(),
    ...earlier,
    nodes: wanted.nodes ?? earlier?.nodes ?? 1,
    replicas: wanted.replicas ?? earlier?.replicas ?? 1,
    store,
    ports: {
      gateway: wanted.port ?? (await choose('gateway')),
      nats: await choose('nats'),
      redis: await choose('redis'),
      proxy: wanted.proxyPort ?? (await choose('proxy')),
    },
  };
  await writeDurably(home.settingsFile, `${JSON.stringify(settings, null, 2)}\n`);
  return settings;
}

export const gatewayUrl = ({ ports }: StackSettings) => `http://${LOOPBACK}:${ports.gateway}`;
export const natsUrl = ({ ports }: StackSettings) => `nats://${LOOPBACK}:${ports.nats}`;

/** All that a client needs, as `offshoot env` prints it. */
export function clientVariables(settings: StackSettings): Record<string, string> {
  const url = gatewayUrl(settings);
  return {
    OFFSHOOT_URL: url,
    OFFSHOOT_API_KEY: settings.apiKey,
    OFFSHOOT_NATS_URL: natsUrl(settings),
    OFFSHOOT_NATS_USER: CLIENT_USER,
    OFFSHOOT_NATS_PASSWORD: settings.natsClientPassword,
    OFFSHOOT_NATS_INBOX: clientInbox(CLIENT_USER),
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_API_KEY: settings.apiKey,
  };
}
