import { isIPv6 } from 'node:net';
import { clientInbox, natsAuthorization } from './permissions';
import {
  clientUsers,
  PROXY_PORT,
  ROUTE_PORT_OFFSET,
  serviceUsers,
  type Address,
  type ClusterRecord,
} from './record';
import { DURABLE_REDIS } from './redis-config';

const MAX_STREAM_REPLICAS = 3;
/** Without quotes, nats-server reads it from its environment. */
const SERVER_NAME = '$NATS_SERVER_NAME';
const WITH_REDIS = ['gateway', 'scheduler', 'snapshot-store', 'image-cache'];
const WITH_CLUSTER_TOKEN = ['gateway', 'snapshot-store', 'image-cache', 'vm-host'];
/** Other services send bulk bytes to one particular replica of these. */
const REACHED_BY_URL = ['image-cache', 'vm-host'];

/** A service, a node, a server or a client. Its folder holds what it needs, and no more. */
export interface Party {
  name: string;
  files: Record<string, string>;
  /** What its certificate must name. A client has none. */
  hosts?: string[];
}

type Variables = Record<string, string | number | false | undefined>;

const at = ({ host, port }: Address) => `${isIPv6(host) ? `[${host}]` : host}:${port}`;
const secretOf = ({ secrets }: ClusterRecord, name: string) => secrets[name] ?? '';
const json = (value: unknown) => `${JSON.stringify(value, null, 2)}\n`;

const envFile = (variables: Variables) =>
  Object.entries(variables)
    .flatMap(([name, value]) => (value ? `${name}=${value}\n` : []))
    .join('');

function linkVariables(record: ClusterRecord, user: string): Variables {
  const scheme = record.tls ? 'tls' : 'nats';
  return {
    OFFSHOOT_NATS_URL: record.nats.map((server) => `${scheme}://${at(server)}`).join(','),
    OFFSHOOT_NATS_USER: user,
    OFFSHOOT_NATS_PASSWORD: secretOf(record, `nats:${user}`),
    NODE_EXTRA_CA_CERTS: record.tls && `${record.prefix}/${user}/ca.crt`,
  };
}

function service(record: ClusterRecord, user: string): Party {
  const { tls, prefix, kubernetes } = record;
  const [name = '', nodeId] = user.split('.');
  const nodeHost = nodeId && record.nodes[nodeId];
  const proxy = name === 'gateway' && (record.proxy ?? false);
  const isReached = REACHED_BY_URL.includes(name);
  const isSpread = record.hosts.length > 0 || kubernetes !== null;
  const redisUrl = `redis${tls ? 's' : ''}://:${secretOf(record, 'redis')}@${at(record.redis)}`;
  const env = envFile({
    ...linkVariables(record, user),
    OFFSHOOT_NATS_REPLICAS: Math.min(record.nats.length, MAX_STREAM_REPLICAS),
    OFFSHOOT_REDIS_URL: WITH_REDIS.includes(name) && redisUrl,
    OFFSHOOT_CLUSTER_TOKEN: WITH_CLUSTER_TOKEN.includes(name) && secretOf(record, 'cluster-token'),
    OFFSHOOT_API_KEY: name === 'gateway' && secretOf(record, 'api-key'),
    OFFSHOOT_SECRETS_KEY: name === 'gateway' && secretOf(record, 'secrets-key'),
    OFFSHOOT_PUBLIC_URL: name === 'gateway' && `http${tls ? 's' : ''}://${at(record.gateway)}`,
    OFFSHOOT_PROXY_PORT: proxy && PROXY_PORT,
    OFFSHOOT_PROXY_URL: proxy && `http${tls ? 's' : ''}://${at(proxy)}`,
    OFFSHOOT_NODE_ID: nodeId,
    OFFSHOOT_HOST: record.listen,
    // Replicas share this file, so each that has a machine or a pod says for itself where it is.
    OFFSHOOT_ADVERTISE_HOST: nodeHost ?? (!(isReached && isSpread) && name),
    OFFSHOOT_TLS_REQUIRED: tls && 'true',
    OFFSHOOT_TLS_CERT: tls && `${prefix}/${user}/tls.crt`,
    OFFSHOOT_TLS_KEY: tls && `${prefix}/${user}/tls.key`,
  });
  const hosts = nodeHost
    ? [nodeHost]
    : [
        name,
        ...(name === 'vm-host' ? [] : record.hosts),
        ...(name === 'gateway' ? [record.gateway.host] : []),
        ...(proxy ? [proxy.host, `*.${proxy.host}`] : []),
        ...(kubernetes !== null && isReached ? [`*.${kubernetes}.pod.cluster.local`] : []),
      ];
  return { name: user, files: { env }, hosts };
}

function client(record: ClusterRecord, user: string): Party {
  const url = `http${record.tls ? 's' : ''}://${at(record.gateway)}`;
  // A project's key comes from `offshoot key create`.
  const key = user === 'client' && secretOf(record, 'api-key');
  const env = envFile({
    OFFSHOOT_URL: url,
    OFFSHOOT_API_KEY: key,
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_API_KEY: key,
    ...linkVariables(record, user),
    OFFSHOOT_NATS_INBOX: clientInbox(user),
  });
  return { name: user, files: { env } };
}

function nats(record: ClusterRecord): Party {
  const users = [...serviceUsers(record), ...clientUsers(record)];
  const file = (name: string) => `${record.prefix}/nats/${name}`;
  const tls = record.tls
    ? { cert_file: file('tls.crt'), key_file: file('tls.key'), timeout: 10 }
    : undefined;
  const port = record.nats[0]?.port ?? 0;
  const routeAt = (host: string) => at({ host, port: port + ROUTE_PORT_OFFSET });
  const password = secretOf(record, 'nats-routes');
  const cluster = {
    name: 'offshoot',
    listen: routeAt(record.listen),
    // Clients have every server's name, and the certificate has no other.
    no_advertise: true,
    authorization: { user: 'route', password, timeout: 30 },
    routes: record.nats.map(({ host }) => `nats://route:${password}@${routeAt(host)}`),
    tls: tls && { ...tls, ca_file: file('ca.crt') },
  };
  const config = (jetstream: object) =>
    json({
      // Servers share this file. A name from the command line would make every reload fail.
      server_name: record.nats.length > 1 ? SERVER_NAME : undefined,
      listen: at({ host: record.listen, port }),
      // A silent client is dropped within 12 s, so that its replicas get its share of the calls.
      ping_interval: '3s',
      ping_max: 3,
      jetstream: { store_dir: '.', ...jetstream },
      tls,
      cluster: record.nats.length > 1 ? cluster : undefined,
      authorization: natsAuthorization(
        Object.fromEntries(users.map((user) => [user, secretOf(record, `nats:${user}`)])),
      ),
    }).replace(`"${SERVER_NAME}"`, SERVER_NAME);
  return {
    name: 'nats',
    files: { 'server.conf': config({ sync_interval: 'always' }), 'server-2.9.conf': config({}) },
    hosts: record.nats.map(({ host }) => host),
  };
}

function redis(record: ClusterRecord): Party {
  const { host, port } = record.redis;
  const secure = [
    'port 0',
    `tls-port ${port}`,
    `tls-cert-file ${record.prefix}/redis/tls.crt`,
    `tls-key-file ${record.prefix}/redis/tls.key`,
    'tls-auth-clients no',
  ];
  const lines = [
    `bind ${record.listen}`,
    ...(record.tls ? secure : [`port ${port}`]),
    `requirepass ${secretOf(record, 'redis')}`,
    ...DURABLE_REDIS,
  ];
  return { name: 'redis', files: { 'server.conf': `${lines.join('\n')}\n` }, hosts: [host] };
}

export const partiesOf = (record: ClusterRecord): Party[] => [
  nats(record),
  redis(record),
  ...serviceUsers(record).map((user) => service(record, user)),
  ...clientUsers(record).map((user) => client(record, user)),
];

/** Makes the Secrets that deploy/kubernetes mounts: `NAME-files`, and for a service `NAME-env`. */
export function kustomization(namespace: string, parties: Party[]): string {
  const inPods = parties.filter(({ name, hosts }) => hosts && !name.includes('.'));
  return json({
    apiVersion: 'kustomize.config.k8s.io/v1beta1',
    kind: 'Kustomization',
    namespace,
    generatorOptions: { disableNameSuffixHash: true },
    secretGenerator: inPods.flatMap(({ name, files }) => {
      const mounted = ['ca.crt', 'tls.crt', 'tls.key', ...(files.env ? [] : ['server.conf'])];
      return [
        { name: `${name}-files`, files: mounted.map((file) => `${name}/${file}`) },
        ...(files.env ? [{ name: `${name}-env`, envs: [`${name}/env`] }] : []),
      ];
    }),
  });
}
