import { randomBytes } from 'node:crypto';
import { isIP } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { token } from '@offshoot/contracts';
import * as z from 'zod';
import { clientUser, nodeUser, SERVICES } from './permissions';

/** What `initCluster` is asked for. Lists add to what the folder has; the rest replace it. */
export interface ClusterOptions {
  /** `ID` or `ID=HOST`. */
  nodes?: string[];
  removeNodes?: string[];
  /** Names and addresses at which the other services are reached. */
  hosts?: string[];
  /** Projects whose platforms get a NATS user of their own. */
  clients?: string[];
  removeClients?: string[];
  /** `HOST[:PORT]`: one server, or a cluster of three or more. They replace the earlier ones. */
  nats?: string[];
  redis?: string;
  gateway?: string;
  /** `DOMAIN[:PORT]`, where guests' ports are reached, or `none`. */
  proxy?: string;
  /** The address that everything listens on. */
  listen?: string;
  /** Where the folders will be on the machines that use them. */
  prefix?: string;
  tls?: boolean;
  /** The Kubernetes namespace. */
  kubernetes?: string;
}

/** Leaves room for a NATS cluster's own port. */
export const ROUTE_PORT_OFFSET = 2000;
export const PROXY_PORT = 7710;
const NAME = /^(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*$/i;
const isHost = (text: string) => NAME.test(text) || (isIP(text) !== 0 && !text.includes('%'));

// No value needs quoting in an environment file, a URL or a server's configuration.
const host = z.string().refine(isHost, 'must be a host name or an IP address');
const pattern = z
  .string()
  .refine((text) => isHost(text.replace(/^\*\./, '')), 'must be a host, an address or *.DOMAIN');
const address = z.object({ host, port: z.int().min(1).max(65_535) });
const listen = z.string().refine((text) => isIP(text) !== 0, 'must be an IP address');
const prefix = z.string().regex(/^(\/[\w.-]+)+$/, 'must be an absolute path of plain characters');
const secret = z.string().regex(/^\w{16,}$/, 'must be 16 or more letters, digits or "_"');

export type Address = z.infer<typeof address>;

/** A stored format: cluster.json. A secret that is taken out of it is made anew. */
export const clusterRecord = z.strictObject({
  version: z.literal(1),
  tls: z.boolean(),
  prefix,
  listen,
  kubernetes: token.nullable(),
  gateway: address,
  proxy: address.nullable().default(null),
  nats: z.array(address).min(1),
  redis: address,
  hosts: z.array(pattern),
  nodes: z.record(token, host),
  clients: z.array(token),
  secrets: z.record(z.string(), secret),
});
export type ClusterRecord = z.infer<typeof clusterRecord>;

function checked<T>(flag: string, schema: z.ZodType<T>, value: unknown, shown = value): T {
  const parsed = schema.safeParse(value);
  if (parsed.success) return parsed.data;
  throw new Error(`--${flag} ${JSON.stringify(shown)}: ${parsed.error.issues[0]?.message}`);
}

function parseAddress(flag: string, text: string, defaultPort: number): Address {
  const [, bracketed, plain, port] = /^(?:\[(.*)\]|([^:]*))(?::(\d+))?$/.exec(text) ?? [];
  const parts = { host: bracketed ?? plain ?? text, port: port ? Number(port) : defaultPort };
  return checked(flag, address, parts, text);
}

function proxyOf(text: string): Address | null {
  if (text === 'none') return null;
  const { host, port } = parseAddress('proxy', text, PROXY_PORT);
  if (isIP(host) === 0 && host.includes('.')) return { host: host.toLowerCase(), port };
  throw new Error(`--proxy ${JSON.stringify(text)}: must be a domain, such as guests.example.net`);
}

function natsServers(given: string[]): Address[] {
  const servers = [...new Set(given)].map((text) => parseAddress('nats', text, 4222));
  if (servers.length === 2) throw new Error('--nats: give one server, or three or more');
  const ports = new Set(servers.map(({ port }) => port));
  if (servers.length > 1 && (ports.size > 1 || Math.max(...ports) + ROUTE_PORT_OFFSET > 65_535)) {
    throw new Error(`--nats: the servers must share one port, below ${65_536 - ROUTE_PORT_OFFSET}`);
  }
  return servers;
}

function nodesOf(earlier: ClusterRecord['nodes'], options: ClusterOptions) {
  const nodes = new Map(Object.entries(earlier));
  for (const id of options.removeNodes ?? []) nodes.delete(id);
  for (const text of options.nodes ?? []) {
    const [id = '', ...rest] = text.split('=');
    const at = rest.length > 0 ? rest.join('=') : (nodes.get(id) ?? id);
    nodes.set(checked('node', token, id, text), checked('node', host, at, text));
  }
  return Object.fromEntries(nodes);
}

export const clientUsers = ({ clients }: Pick<ClusterRecord, 'clients'>) => [
  'client',
  ...clients.map(clientUser),
];

/** The users that `options` takes away. Each has a folder of the same name. */
export const removedUsers = ({ removeNodes = [], removeClients = [] }: ClusterOptions) => [
  ...removeNodes.map((id) => nodeUser(checked('remove-node', token, id))),
  ...removeClients.map((name) => clientUser(checked('remove-client', token, name))),
];

/** Each has a NATS user and a folder. Kubernetes gives every node the same one. */
export const serviceUsers = (record: Pick<ClusterRecord, 'nodes' | 'kubernetes'>) => [
  ...SERVICES.filter((service) => service !== 'vm-host' || record.kubernetes !== null),
  ...Object.keys(record.nodes).map(nodeUser),
];

const DEFAULTS: ClusterRecord = {
  version: 1,
  tls: true,
  prefix: '/etc/offshoot',
  listen: '0.0.0.0',
  kubernetes: null,
  gateway: { host: 'gateway', port: 7700 },
  proxy: null,
  nats: [{ host: 'nats', port: 4222 }],
  redis: { host: 'redis', port: 6379 },
  hosts: [],
  nodes: {},
  clients: [],
  secrets: {},
};

/** The addresses that deploy/kubernetes gives, in place of those that nobody has chosen. */
function inNamespace(namespace: string, record: ClusterRecord): ClusterRecord {
  const isDefault = (part: 'nats' | 'gateway') => isDeepStrictEqual(record[part], DEFAULTS[part]);
  const servers = [0, 1, 2].map((index) => `nats-${index}.nats.${namespace}.svc`);
  return {
    ...record,
    ...(isDefault('nats') && { nats: natsServers(servers) }),
    ...(isDefault('gateway') && {
      gateway: { ...record.gateway, host: `gateway.${namespace}.svc` },
    }),
  };
}

/**
 * The record after `options`, with a secret for each party that it then has, and no other. A party
 * that is removed and added at once gets a new one.
 */
export function amend(options: ClusterOptions, earlier = DEFAULTS): ClusterRecord {
  const revoked = removedUsers(options).map((user) => `nats:${user}`);
  const clients = earlier.clients.filter((name) => !options.removeClients?.includes(name));
  const replaced = <T>(flag: keyof ClusterOptions, schema: z.ZodType<T>, old: T) =>
    options[flag] === undefined ? old : checked(flag, schema, options[flag]);
  const added = (flag: string, schema: z.ZodType<string>, old: string[], more: string[] = []) => [
    ...new Set([...old, ...more.map((each) => checked(flag, schema, each))]),
  ];
  const moved = (flag: 'gateway' | 'redis', text = options[flag]) =>
    text === undefined ? earlier[flag] : parseAddress(flag, text, DEFAULTS[flag].port);
  const record = {
    ...earlier,
    tls: options.tls ?? earlier.tls,
    prefix: replaced('prefix', prefix, earlier.prefix),
    listen: replaced('listen', listen, earlier.listen),
    kubernetes: replaced('kubernetes', token.nullable(), earlier.kubernetes),
    gateway: moved('gateway'),
    proxy: options.proxy === undefined ? earlier.proxy : proxyOf(options.proxy),
    redis: moved('redis'),
    nats: options.nats?.length ? natsServers(options.nats) : earlier.nats,
    hosts: added('host', pattern, earlier.hosts, options.hosts),
    clients: added('client', token, clients, options.clients),
    nodes: nodesOf(earlier.nodes, options),
  };
  if (record.kubernetes !== null && (!record.tls || record.prefix !== DEFAULTS.prefix)) {
    throw new Error(`--kubernetes: the manifests need TLS, and the prefix ${DEFAULTS.prefix}`);
  }
  if (![null, record.kubernetes].includes(earlier.kubernetes)) {
    throw new Error(`--kubernetes: this cluster is in the namespace ${earlier.kubernetes}`);
  }
  const users = [...serviceUsers(record), ...clientUsers(record)].map((user) => `nats:${user}`);
  const secrets = ['api-key', 'secrets-key', 'cluster-token', 'redis', 'nats-routes', ...users].map(
    (name) => {
      const fresh = `${name === 'api-key' ? 'e2b_' : ''}${randomBytes(20).toString('hex')}`;
      return [name, revoked.includes(name) ? fresh : (earlier.secrets[name] ?? fresh)] as const;
    },
  );
  const amended = { ...record, secrets: Object.fromEntries(secrets) };
  return amended.kubernetes === null ? amended : inNamespace(amended.kubernetes, amended);
}
