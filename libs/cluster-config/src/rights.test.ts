import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import * as contracts from '@offshoot/contracts';
import { ownerOf, SERVICES } from './permissions';
import { RIGHTS } from './rights';

const groups = Object.entries(contracts).filter(([name]) => name.endsWith('Calls')) as [
  string,
  Record<string, contracts.Call>,
][];

function sourceOf(service: string): string {
  const dir = join(checkoutRoot(), 'services', service, 'src');
  return readdirSync(dir, { recursive: true, encoding: 'utf8' })
    .filter((path) => path.endsWith('.ts') && !/\btests?\b|fake|simulat/.test(path))
    .map((path) => readFileSync(join(dir, path), 'utf8'))
    .join('\n');
}

/** The calls whose names follow `before` in the source. */
const namedIn = (source: string, before = '') =>
  groups.flatMap(([group, calls]) =>
    Object.entries(calls)
      .filter(([key]) => new RegExp(`${before}\\b${group}\\.${key}\\b`).test(source))
      .map(([, call]) => call),
  );

const names = (calls: contracts.Call[]) => [...new Set(calls.map(({ name }) => name))].sort();

test('every service has a row', () => {
  expect(SERVICES.toSorted()).toEqual(readdirSync(join(checkoutRoot(), 'services')).sort());
});

test.each(SERVICES)('rights.ts has what the source of %s does on NATS', (service) => {
  const source = sourceOf(service);
  const { calls, broadcasts = [], events, buckets = [] } = RIGHTS[service];
  const isForeign = (call: contracts.Call) => ownerOf(call) !== service;
  const made = [
    ...namedIn(source).filter(isForeign),
    ...(service === 'vm-host' ? namedIn(source, '\\.call\\(\\s*') : []),
  ];
  expect(names([...calls, ...broadcasts])).toEqual(expect.arrayContaining(names(made)));
  expect(names(namedIn(source, '\\.serve\\(\\s*').filter(isForeign))).toEqual([]);

  // Under another name, a service's calls would escape this test.
  const renamed = groups.filter(([group]) => new RegExp(`= ${group};`).test(source));
  expect(names(renamed.flatMap(([, all]) => Object.values(all)).filter(isForeign))).toEqual([]);

  expect(events === 'publishes').toBe(source.includes('publishEvent('));
  expect(events === 'consumes').toBe(source.includes('consumeEvents('));
  expect(buckets).toHaveLength(source.split('views.kv(').length - 1);
  for (const bucket of buckets) expect(source).toContain(`'${bucket}'`);
});
