import { execFileSync } from 'node:child_process';
import { X509Certificate } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { initCluster, SERVICES } from '@offshoot/cluster-config';
import { ConfiguredCluster } from '@offshoot/testing';
import { covers } from '@offshoot/tls';

// What needs neither systemd nor Kubernetes. `npm run test:deploy` has those.
const root = checkoutRoot();
const cluster = new ConfiguredCluster();
beforeAll(() => initCluster(cluster.dir, { kubernetes: 'space' }));
afterAll(() => cluster.stop());

const filesIn = (dir: string) =>
  readdirSync(join(root, dir), { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile() && !entry.name.includes('test'))
    .map((entry) => join(entry.parentPath, entry.name));
const textOf = (paths: string[]) => paths.map((path) => readFileSync(path, 'utf8')).join('\n');
const settingsIn = (text: string) => text.match(/\b(OFFSHOOT|AWS|OTEL)_\w+/g) ?? [];

function settingsOf(service: string): string[] {
  const own = textOf(filesIn(`services/${service}/src`));
  const libs = ['service', 'telemetry', ...(own.includes('storeSettings') ? ['object-store'] : [])];
  const source = own + textOf(libs.flatMap((lib) => filesIn(`libs/${lib}/src`)));
  return source.match(/(?<=^\s+)[A-Z][A-Z\d_]+(?=: )/gm)!;
}

const deployed = [...filesIn('deploy/systemd'), ...filesIn('deploy/kubernetes')];
const serviceOf = (path: string) =>
  /(offshoot-node@\.service|in-pod\.sh)$/.test(path)
    ? 'vm-host'
    : SERVICES.find((name) => path.slice(root.length).includes(name));

test.each(SERVICES)('%s has a unit and a manifest, and reads each setting they give', (service) => {
  const own = deployed.filter((path) => serviceOf(path) === service);
  for (const kind of ['systemd', 'kubernetes']) expect(own.join()).toContain(`deploy/${kind}/`);
  const shared = deployed.filter((path) => !serviceOf(path));
  const given = settingsIn(textOf([...own, ...shared, join(cluster.dir, service, 'env')]));
  expect(given).toContain('OFFSHOOT_PORT');
  expect(given.filter((name) => !settingsOf(service).includes(name))).toEqual([]);
});

test("a pod's name is one that its certificate covers, and a machine's makes a node id", () => {
  const env = { POD_IP: '10.1.2.3', POD_NAMESPACE: 'space', NODE_NAME: 'kvm-1.example' };
  const print = ['printenv', 'OFFSHOOT_ADVERTISE_HOST', 'OFFSHOOT_NODE_ID'];
  const script = join(root, 'deploy/kubernetes/in-pod.sh');
  const [host, nodeId] = `${execFileSync('/bin/sh', [script, ...print], { env })}`.split('\n');
  expect([host, nodeId]).toEqual(['10-1-2-3.space.pod.cluster.local', 'kvm-1-example']);
  const certificate = (name: string) =>
    new X509Certificate(readFileSync(join(cluster.dir, name, 'tls.crt')));
  const covered = SERVICES.filter((name) => covers(certificate(name), host!));
  expect(covered).toEqual(['image-cache', 'vm-host']);
});
