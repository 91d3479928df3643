import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect } from 'node:util';
import { makeImage } from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import fc from 'fast-check';
import { expect, onTestFinished, test, vi } from 'vitest';
import { FakeRegistry } from '../fake-registry';
import { parseChallenges } from './challenge';
import { Registries } from './registries';

const image = makeImage({ layers: [] });
const caller = { signal: new AbortController().signal };
const PAIR = { username: 'me', password: 'hunter2' };
const BASIC = `Basic ${btoa('me:hunter2')}`;

/** A registry that takes only the latest token of a server elsewhere. */
async function setUp(auth?: any) {
  const registry = await FakeRegistry.start(onTestFinished, [image]);
  const tokens = await FakeRegistry.start(onTestFinished, []);
  const state = { issued: 0, valid: '' };
  tokens.behaviour = ({ method }, response) => {
    state.valid = `token-${++state.issued}`;
    const answer = method === 'GET' ? { token: state.valid } : { access_token: state.valid };
    response.end(
      JSON.stringify({ ...answer, expires_in: 3000, refresh_token: `refresh-${state.issued}` }),
    );
  };
  const challenge = `Basic realm="x", Bearer realm="${tokens.url}/token?tenant=1",service="the service"`;
  registry.behaviour = ({ headers }, response, serve) =>
    headers.authorization === `Bearer ${state.valid}`
      ? serve()
      : response.writeHead(401, { 'www-authenticate': challenge }).end();
  const DOCKER_CONFIG = scratchDir(onTestFinished);
  const registries = new Registries({
    insecureRegistries: [],
    env: { DOCKER_CONFIG },
    firstDelayMs: 1,
  });
  const repository = registries.repository(
    { registry: registry.host, repository: 'team/app' },
    auth,
  );
  const logIn = (entry: object) =>
    writeFileSync(
      join(DOCKER_CONFIG, 'config.json'),
      JSON.stringify({ auths: { [registry.host]: entry } }),
    );
  const breakHelper = () =>
    writeFileSync(join(DOCKER_CONFIG, 'config.json'), '{"credsStore":"offshoot-absent"}');
  return {
    registry,
    tokens,
    state,
    breakHelper,
    logIn,
    get: () => repository.manifest('1', caller),
  };
}

test('requests share one token, which is replaced when revoked, and before it expires', async () => {
  const { registry, tokens, state, get } = await setUp(PAIR);
  const manifests = await Promise.all([get(), get(), get()]);
  expect(manifests).toEqual(Array(3).fill(image.manifest.data));
  expect(tokens.requests).toMatchObject([{ method: 'GET', headers: { authorization: BASIC } }]);
  expect(Object.fromEntries(tokens.requests[0]!.url.searchParams)).toEqual({
    tenant: '1',
    service: 'the service',
    scope: 'repository:team/app:pull',
    account: 'me',
  });

  state.valid = 'revoked';
  await Promise.all([get(), get(), get()]);
  expect(state.issued).toBe(2);

  const later = performance.now() + 2_900_000;
  const clock = vi.spyOn(performance, 'now').mockReturnValue(later);
  onTestFinished(() => clock.mockRestore());
  registry.requests.length = 0;
  await get();
  expect(registry.requests).toMatchObject([{ headers: { authorization: 'Bearer token-3' } }]);
});

test('a public image needs no credentials', async () => {
  const { tokens, get } = await setUp();
  await get();
  expect(tokens.requests[0]!.headers.authorization).toBeUndefined();
});

test('an identity token is exchanged by POST, and its successor is used next', async () => {
  const { tokens, state, get } = await setUp({ identityToken: 'a&b' });
  await get();
  state.valid = 'revoked';
  await get();
  expect(
    tokens.requests.map(({ body }) => Object.fromEntries(new URLSearchParams(body))),
  ).toMatchObject([
    {
      grant_type: 'refresh_token',
      refresh_token: 'a&b',
      service: 'the service',
      scope: 'repository:team/app:pull',
    },
    { refresh_token: 'refresh-1' },
  ]);
});

test('a password is posted to a token server that takes no GET', async () => {
  const { tokens, get } = await setUp(PAIR);
  const issue = tokens.behaviour;
  tokens.behaviour = (request, response, serve) =>
    request.method === 'GET' ? response.writeHead(405).end() : issue(request, response, serve);
  await get();
  expect(tokens.requests[1]!.body).toContain('grant_type=password&username=me&password=hunter2');
});

test('a posted login follows no redirect to another origin', async () => {
  const { registry, tokens, get } = await setUp({ identityToken: 'secret' });
  tokens.behaviour = (_, response) =>
    response.writeHead(307, { location: `${registry.url}/elsewhere` }).end();
  await expect(get()).rejects.toThrow(/redirects a login/);
  expect(registry.requestsFor('elsewhere')).toEqual([]);
});

test('a broken credential helper fails only a pull that needs a login', async () => {
  const { tokens, state, breakHelper, get } = await setUp();
  breakHelper();
  expect(await get()).toEqual(image.manifest.data);
  state.valid = 'revoked';
  tokens.behaviour = (_, response) => response.writeHead(401).end();
  await expect(get()).rejects.toThrow(/offshoot-absent/);
});

test("a new login in the service's own config counts at once, but a request's wins", async () => {
  for (const auth of [undefined, { username: 'other', password: 'wrong' }]) {
    const { registry, logIn, get } = await setUp(auth);
    registry.behaviour = ({ headers }, response, serve) =>
      headers.authorization === BASIC
        ? serve()
        : response.writeHead(401, { 'www-authenticate': 'Basic realm="x"' }).end();
    await expect(get()).rejects.toThrow(
      auth ? /refuses the credentials/ : /needs credentials .*docker login/,
    );
    logIn(PAIR);
    if (auth) await expect(get()).rejects.toMatchObject({ code: 'permission_denied' });
    else expect(await get()).toEqual(image.manifest.data);
  }
});

test.each([
  ['registry', 403, /refuses the credentials .*\(no: Bearer … …\)/],
  ['tokens', 401, /answered with status 401/],
  ['tokens', 200, /gave no token/],
] as const)(
  'an error holds no secret that the %s server repeats with status %i',
  async (who, status, why) => {
    const parts = await setUp(PAIR);
    const usual = parts[who].behaviour;
    parts[who].behaviour = (request, response, serve) => {
      const { authorization } = request.headers;
      if (!authorization) return usual(request, response, serve);
      response
        .writeHead(status)
        .end(JSON.stringify({ errors: [{ message: `no:\n${authorization} hunter2` }] }));
    };
    const error = await parts.get().catch((error) => error);
    expect(error).toMatchObject({ code: 'permission_denied', message: expect.stringMatching(why) });
    expect(inspect(error, { depth: null })).not.toMatch(/hunter2|token-1|bWU6/);
  },
);

test('challenges survive any quoted value', () => {
  fc.assert(
    fc.property(fc.string(), fc.string(), (realm, noise) => {
      const quoted = realm.replace(/["\\]/g, '\\$&');
      expect(parseChallenges(`Basic, BEARER Realm="${quoted}" , scope=a:b`)).toEqual([
        { scheme: 'basic', parameters: new Map() },
        { scheme: 'bearer', parameters: new Map(Object.entries({ realm, scope: 'a:b' })) },
      ]);
      expect(parseChallenges(`Bearer ,${noise}`)[0]!.scheme).toBe('bearer');
    }),
    { seed: 1 },
  );
});
