import fc from 'fast-check';
import { expect, test } from 'vitest';
import { OffshootError } from '@offshoot/contracts';
import { Tokens } from '../access/tokens';
import { headersForClient, headersForGuest } from './headers';
import { parseVisit } from './visit';

const proxyUrl = new URL('https://guests.example:7710');
const origin = 'https://80-abc.guests.example:7710';
const visit = (headers = {}, url = '/', method = 'GET') =>
  parseVisit(
    { url, method, headers: { host: '80-abc.guests.example:7710', ...headers } },
    proxyUrl,
  );
const message = (...rawHeaders) => ({
  rawHeaders,
  headers: Object.fromEntries(
    rawHeaders.flatMap((name, at) => (at % 2 ? [] : [[name.toLowerCase(), rawHeaders[at + 1]]])),
  ),
});

test('a port is named by its host in any letter case, or by headers, and never by both', () => {
  expect(visit({ host: '80-ABC.Guests.Example.' })).toMatchObject({ id: 'abc', port: 80, origin });
  const named = { 'offshoot-sandbox-id': 'xyz', 'offshoot-sandbox-port': '9' };
  expect(visit({ ...named, host: 'proxy' })).toMatchObject({
    id: 'xyz',
    port: 9,
    origin: undefined,
  });
  expect(() => visit(named)).toThrow('either by the host');
  for (const host of ['080-abc', '0-abc', '65536-abc', '80-', '80-a.b', 'abc']) {
    expect(() => visit({ host: `${host}.guests.example` }), host).toThrow('either by the host');
  }
  expect(() => visit({ host: '80-abc.other.example' })).toThrow('either by the host');
  expect(() => visit({}, 'http://elsewhere/')).toThrow('must start with');
});

test('the token leaves the query and the cookies, and the rest stays as it was written', () => {
  const cookie = 'a=1; offshoot_token=C; b="x y"';
  expect(visit({ cookie }, '/p?x=%2f+&offshoot_token=Q&&y')).toMatchObject({
    path: '/p?x=%2f+&&y',
    cookie: 'a=1; b="x y"',
    tokens: ['Q', 'C'],
  });
  expect(visit({}, '/p?').path).toBe('/p?');
  expect(visit({ accept: 'text/html' }, '/?offshoot_token=Q')).toMatchObject({
    path: '/',
    isLink: true,
  });
});

test.each([
  [{}, 'GET', true],
  [{ origin }, 'POST', true],
  [{ 'sec-fetch-site': 'same-origin' }, 'GET', true],
  [{ 'sec-fetch-site': 'same-site', 'sec-fetch-dest': 'document' }, 'GET', true],
  [{ 'sec-fetch-site': 'same-site', 'sec-fetch-dest': 'script' }, 'GET', false],
  [{ 'sec-fetch-site': 'same-site', 'sec-fetch-dest': 'iframe' }, 'GET', false],
  [{ origin: 'https://80-other.guests.example:7710', upgrade: 'websocket' }, 'GET', false],
  [{ origin: 'null' }, 'POST', false],
])('with %j, a %s may use the cookie: %s', (headers, method, may) => {
  const { tokens } = visit({ ...headers, cookie: 'offshoot_token=C' }, '/', method);
  expect(tokens).toEqual(may ? ['C'] : []);
});

test('any request is parsed or refused, and no token is left for the guest', () => {
  const bits = [
    'offshoot_token=',
    'T',
    '&',
    '?',
    ';',
    ' ',
    '=',
    '/',
    '80-abc',
    '.guests.example',
    ':',
  ];
  const text = fc.string({ unit: fc.constantFrom(...bits), maxLength: 12 });
  const host = fc.oneof(text, fc.constant('80-abc.guests.example'));
  fc.assert(
    fc.property(host, text, text, (host, url, cookie) => {
      let parsed;
      try {
        parsed = visit({ host, cookie }, `/${url}`);
      } catch (error) {
        return void expect(error).toBeInstanceOf(OffshootError);
      }
      expect(parsed.cookie).not.toMatch(/(^|;) *offshoot_token=/);
      expect(new URL(`http://h${parsed.path}`).searchParams.has('offshoot_token')).toBe(false);
    }),
    { seed: 1, numRuns: 2000 },
  );
});

test("a guest gets no header of the proxy's, and a body keeps its length", () => {
  const request = message(
    ...['Host', 'h', 'Offshoot-Token', 'T', 'Authorization', 'own', 'X-Forwarded-For', 'lie'],
    ...['Connection', 'X-Hop, Content-Length', 'X-Hop', '1', 'Content-Length', '3'],
  );
  const from = { address: '10.0.0.1', protocol: 'https' };
  expect(headersForGuest(request, visit(), from).flat()).toEqual([
    ...['Host', 'h', 'Authorization', 'own', 'Content-Length', '3'],
    ...['X-Forwarded-For', '10.0.0.1', 'X-Forwarded-Host', 'h', 'X-Forwarded-Proto', 'https'],
  ]);
});

test("a guest's cookies reach no other guest, and cannot replace the token", () => {
  const answer = message(
    ...['Set-Cookie', 'a=1; DOMAIN = guests.example; Path=/', 'set-cookie', 'domain=2'],
    ...['Set-Cookie', ' offshoot_token =x', 'Set-Cookie', '=offshoot_token=x'],
    ...['Clear-Site-Data', '"cookies"'],
  );
  expect(headersForClient(answer)).toEqual([
    ['Set-Cookie', 'a=1; Path=/'],
    ['set-cookie', 'domain=2'],
  ]);
});

test('a token is good for one port of one sandbox, and for no change of its text', () => {
  const [tokens, target] = [new Tokens('root'), ['port', 'abc', 80]];
  const grant = { keyId: 'k1', expiresMs: 1234 };
  const token = tokens.sign(target, grant);
  expect(tokens.verify(target, token)).toEqual(grant);
  expect(tokens.verify(['port', 'abc', 81], token)).toBeUndefined();
  expect(tokens.verify(['port', 'abd', 80], token)).toBeUndefined();
  expect(new Tokens('other').verify(target, token)).toBeUndefined();
  for (let at = 0; at < token.length; at++) {
    const changed = token.slice(0, at) + (token[at] === '7' ? '8' : '7') + token.slice(at + 1);
    expect(tokens.verify(target, changed)).toBeUndefined();
  }
});
