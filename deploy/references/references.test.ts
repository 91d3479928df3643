import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import specs from '@asyncapi/specs';
import { Validator } from '@seriousme/openapi-schema-validator';
import { Ajv } from 'ajv';
import { expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { api, artifactRoute, streamRoutes } from '@offshoot/contracts';
import { fakeSandbox, referenceErrors } from '@offshoot/testing';
import { asyncApi } from './asyncapi';
import { openApi } from './openapi';

const committed = (name: string) =>
  JSON.parse(readFileSync(join(checkoutRoot(), 'docs', `${name}.json`), 'utf8'));

test.each([
  ['openapi', openApi],
  ['asyncapi', asyncApi],
])('docs/%s.json is what the contracts give, and each $ref leads somewhere', (name, make) => {
  const document = committed(name);
  expect(document, 'run `npm run references`').toEqual(make());
  const refs = [...JSON.stringify(document).matchAll(/"\$ref":"#\/([^"]+)"/g)];
  const dangling = refs.filter(
    ([, path]) => !path!.split('/').reduce((at, key) => at?.[key], document),
  );
  expect(refs.length).toBeGreaterThan(Object.keys(api).length);
  expect(dangling).toEqual([]);
});

test('each is valid by its own specification', async () => {
  expect(await new Validator().validate(committed('openapi'))).toEqual({ valid: true });
  const ajv = new Ajv({
    strict: false,
    validateFormats: false,
    meta: false,
    validateSchema: false,
  });
  ajv.validate(specs.schemas['3.0.0'], committed('asyncapi'));
  expect(ajv.errors).toBeNull();
});

test('no subject and no route is left out', () => {
  const addresses = Object.values<any>(committed('asyncapi').channels).map(
    ({ address }) => address,
  );
  const { paths } = committed('openapi');
  for (const name of Object.keys(api)) {
    expect(addresses).toContain(`offshoot.v1.${name}`);
    expect(paths).toHaveProperty([`/v1/${name.replace('.', '/')}`, 'post']);
  }
  const others = Object.values<any>(paths).flatMap((of) =>
    Object.keys(of).filter((m) => m !== 'post'),
  );
  expect(others).toHaveLength([...Object.values(streamRoutes), artifactRoute].length);
});

test.each(['openapi', 'asyncapi'] as const)(
  '%s judges requests as the gateway does',
  (document) => {
    const takes = (id: string, value: unknown) => referenceErrors(document, id, value).length === 0;
    for (const request of [
      { template: 'base' },
      { template: 'base', env: { A: 'b' }, timeoutMs: null, network: { allow: ['example.test'] } },
      { template: 'base', volumes: [{ name: 'v', path: '/v' }], limits: { cpuPercent: 50 } },
      {},
      { template: 'base', vcpus: 0 },
      { template: 'base', env: { A: 1 } },
      { template: 'base', colour: 'green' },
    ]) {
      const isTaken = api['sandbox.create'].request.safeParse(request).success;
      expect(takes('SandboxCreateRequest', request), JSON.stringify(request)).toBe(isTaken);
    }
    const result = fakeSandbox();
    expect(takes('SandboxGetReply', { ok: true, result: { ...result, added: 1 } })).toBe(true);
    expect(takes('SandboxGetReply', { ok: true, result: { ...result, id: 1 } })).toBe(false);
  },
);
