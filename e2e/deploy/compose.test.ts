import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { parse } from 'yaml';
import { checkoutRoot } from '@offshoot/assets';

// What needs no Docker engine. `npm run test:compose` runs the file.
const read = (path: string) => readFileSync(join(checkoutRoot(), path), 'utf8');
const { services } = parse(read('deploy/compose.yaml'), { merge: true });
const containers: [string, any][] = Object.entries(services);

test('compose.yaml runs every service', () => {
  const others = readdirSync(join(checkoutRoot(), 'services')).filter((one) => one !== 'vm-host');
  for (const name of others) expect(services[name]?.command).toContain(`dist/${name}.js`);
});

test.each(containers)('%s is confined, checked, and published on loopback only', (name, one) => {
  expect([one.privileged, one.cap_drop]).toEqual([undefined, ['ALL']]);
  expect(one.image).toMatch(/^\$\{\w+_IMAGE:-/);
  for (const port of one.ports ?? []) expect(port).toMatch(/^127\.0\.0\.1:/);
  if (!['init', 'cli'].includes(name)) expect(one.healthcheck.test).toBeTruthy();
});

test("no container but init has another's secrets", () => {
  for (const [name, { volumes = [] }] of containers.filter(([name]) => name !== 'init')) {
    for (const volume of volumes.filter((each) => each.includes('secrets:'))) {
      expect(volume).toMatch(new RegExp(`^${name === 'cli' ? 'client' : name}-secrets:.*:ro$`));
      expect(services.init.volumes.join(' ')).toContain(`${volume.split(':')[0]}:/parties/`);
    }
  }
});

test('the image has the packages that set-up installs for running sandboxes', () => {
  const [, running] = /# Running sandboxes(.*?)# The benchmark/s.exec(
    read('deploy/setup/packages.txt'),
  );
  const needed = [...running.matchAll(/^all +(\S+)/gm)].map(([, name]) => name);
  const inImage = [
    ...read('deploy/docker/packages.txt').split('\n'),
    'nats-server',
    'redis-server',
  ];
  expect(needed).toContain('bubblewrap');
  expect(inImage).toEqual(expect.arrayContaining(needed));
});
