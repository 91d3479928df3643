import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { parseAllDocuments } from 'yaml';
import { checkoutRoot } from '@offshoot/assets';
import { initCluster } from '@offshoot/cluster-config';
import { ConfiguredCluster, findProgram, freePort, waitFor } from '@offshoot/testing';

// A real API server judges the manifests. It has no kubelet, so no pod runs.
const MANIFESTS = join(checkoutRoot(), 'deploy/kubernetes');
const DRY_RUN = ['apply', '--dry-run=server', '--validate=strict'];
const cluster = new ConfiguredCluster();
const file = (name: string) => join(cluster.root, name);
let login: string[];
let objects: any[];

function kubectl(words: string[], input = '') {
  const options = { env: { PATH: process.env.PATH, HOME: cluster.root } };
  const run = promisify(execFile)(findProgram('kubectl')!, [...login, ...words], options);
  run.child.stdin!.end(input);
  return run;
}

const rendered = async (dir: string) =>
  parseAllDocuments((await kubectl(['kustomize', dir])).stdout).map((each) => each.toJS());
const named = (kind: string, name: string) =>
  objects.find((each) => each.kind === kind && each.metadata.name === name);
const workloads = () => objects.filter(({ spec }) => spec?.template);
const secretText = (name: string, key: string) => atob(named('Secret', name).data[key]);

beforeAll(async () => {
  await initCluster(cluster.dir, { kubernetes: 'offshoot' });
  const [store, peer] = [await freePort(), await freePort()].map((at) => `http://127.0.0.1:${at}`);
  const etcd = [`--listen-client-urls=${store}`, `--advertise-client-urls=${store}`];
  const peers = [`--listen-peer-urls=${peer}`, `--initial-advertise-peer-urls=${peer}`];
  const members = `--initial-cluster=default=${peer}`;
  await cluster.start('etcd', ['etcd', ...etcd, ...peers, members], /ready to serve client/);

  const [token, port] = [randomUUID(), await freePort()];
  writeFileSync(file('tokens'), `${token},admin,admin,system:masters\n`);
  const [cert, key] = ['crt', 'key'].map((kind) => join(cluster.dir, `gateway/tls.${kind}`));
  const apiServer = [
    ...['kube-apiserver', `--etcd-servers=${store}`, '--allow-privileged', `--secure-port=${port}`],
    ...['--bind-address=127.0.0.1', '--advertise-address=127.0.0.1'],
    ...['--endpoint-reconciler-type=none', '--service-cluster-ip-range=10.96.0.0/24'],
    ...[`--tls-cert-file=${cert}`, `--tls-private-key-file=${key}`],
    ...[`--service-account-key-file=${cert}`, `--service-account-signing-key-file=${key}`],
    ...['--service-account-issuer=test', `--token-auth-file=${file('tokens')}`],
  ];
  await cluster.start('apiserver', apiServer, /Serving securely/);
  const ca = `--certificate-authority=${join(cluster.dir, 'ca.crt')}`;
  login = [`--server=https://127.0.0.1:${port}`, `--token=${token}`, ca];
  await waitFor(() => kubectl(['apply', '-f', join(MANIFESTS, 'namespace.yaml')]));
  objects = [...(await rendered(MANIFESTS)), ...(await rendered(cluster.dir))];
});
afterAll(() => cluster.stop());

test('the API server takes the manifests and the Secrets, and refuses a misspelt field', async () => {
  const runs = [
    await kubectl([...DRY_RUN, '-k', MANIFESTS]),
    await kubectl([...DRY_RUN, '-k', cluster.dir]),
  ];
  expect(runs.map(({ stderr }) => stderr)).toEqual(['', '']);
  expect(runs.flatMap(({ stdout }) => stdout.trim().split('\n'))).toHaveLength(objects.length);
  const misspelt = JSON.stringify(named('DaemonSet', 'vm-host')).replace('hostPath', 'hostpath');
  await expect(kubectl([...DRY_RUN, '-f', '-'], misspelt)).rejects.toThrow('unknown field');
});

test('all but vm-host and image-cache meet the standard `restricted`', async () => {
  await kubectl(['label', 'namespace', 'offshoot', 'pod-security.kubernetes.io/warn=restricted']);
  const privileged = [];
  for (const workload of workloads()) {
    const { stderr } = await kubectl([...DRY_RUN, '-f', '-'], JSON.stringify(workload));
    if (stderr.includes('would violate PodSecurity')) privileged.push(workload.metadata.name);
  }
  expect(privileged.sort()).toEqual(['image-cache', 'vm-host']);
});

test('each pod has its own Secrets, and they hold every file that its settings name', () => {
  expect(workloads()).toHaveLength(8);
  for (const { metadata, spec } of workloads()) {
    const { name } = metadata;
    const { containers, volumes } = spec.template.spec;
    const { envFrom = [], volumeMounts } = containers[0];
    const settings = envFrom.flatMap(({ secretRef }) => secretRef?.name ?? []);
    const usesStore = ['snapshot-store', 'image-cache'].includes(name);
    const isServer = ['nats', 'redis'].includes(name);
    expect(settings).toEqual(isServer ? [] : [`${name}-env`, ...(usesStore ? ['store-env'] : [])]);
    expect(volumes.flatMap(({ secret }) => secret?.secretName ?? [])).toEqual([`${name}-files`]);

    const { mountPath } = volumeMounts.find((mount) => mount.name === 'files');
    const mounted = Object.keys(named('Secret', `${name}-files`).data).map(
      (key) => `${mountPath}/${key}`,
    );
    const text = isServer
      ? secretText(`${name}-files`, 'server.conf')
      : Object.values<string>(named('Secret', `${name}-env`).data)
          .map(atob)
          .join('\n');
    expect(mounted).toEqual(expect.arrayContaining(text.match(/\/etc\/offshoot\/[\w./-]+/g)!));
  }
});

test('the addresses in the Secrets are those of the Services', () => {
  const { replicas, serviceName } = named('StatefulSet', 'nats').spec;
  const portOf = (service: string) => named('Service', service).spec.ports[0].port;
  const servers = Array.from({ length: replicas }, (_, index) => `nats-${index}.${serviceName}`);
  expect(secretText('gateway-env', 'OFFSHOOT_NATS_URL')).toBe(
    servers.map((server) => `tls://${server}.offshoot.svc:${portOf('nats')}`).join(','),
  );
  expect(secretText('gateway-env', 'OFFSHOOT_REDIS_URL')).toContain(`@redis:${portOf('redis')}`);
  expect(cluster.env('client').OFFSHOOT_URL).toBe(
    `https://gateway.offshoot.svc:${portOf('gateway')}`,
  );
});
