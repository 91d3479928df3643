import fc from 'fast-check';
import { expect, test } from 'vitest';
import { api, decodeRequest, OffshootError, parseQuery, parseRequest, streamRoutes } from './index';

const create = (json: string) =>
  parseRequest(api['sandbox.create'].request, decodeRequest(Buffer.from(json)));

test('a request gets its defaults, with or without a BOM and CRLF', () => {
  const expected = {
    template: 'base',
    timeoutMs: 3_600_000,
    onTimeout: 'pause',
    onLost: 'keep',
    checkpointEveryMs: null,
    autoResume: false,
    diskOnlyOnTimeout: false,
    queueMs: 10_000,
  };
  expect(create('{"template":"base"}')).toEqual(expected);
  expect(create('\uFEFF{\r\n"template": "base"\r\n}\r\n')).toEqual(expected);
});

test.each([
  ['{"template":"base","Timeout":1}', 'unknown field "Timeout"'],
  [`{"template":[${'1,'.repeat(70_000)}1]}`, 'holds more than 70000 JSON values'],
  ['{"template":"base","timeoutMs":"5"}', 'timeoutMs: '],
  ['{"template":"base","env":{"__proto__":"x"}}', '"__proto__" cannot be a name'],
  ['{"template":"base","env":{"A":"\\ud800"}}', 'env.A: must not hold a lone surrogate'],
  [
    JSON.stringify({
      template: 'base',
      labels: Object.fromEntries([...'abcde'].map((k) => [k, 'x'.repeat(1000)])),
    }),
    'at most 4 KiB',
  ],
])('the error names the cause: %#', (json, message) => {
  expect(() => create(json)).toThrow(message);
});

test('any bytes and any JSON are accepted, or refused with a short typed error', () => {
  const bodies = fc.oneof(
    fc.uint8Array(),
    fc.json().map((json) => Buffer.from(json)),
    fc
      .dictionary(
        fc.constantFrom('id', 'argv', 'env', 'labels', 'stdin', 'stdinEncoding', 'data', 'path'),
        fc.jsonValue(),
      )
      .map((body) => Buffer.from(JSON.stringify(body))),
  );
  const property = fc.property(
    fc.constantFrom(...Object.values(api)),
    bodies,
    ({ request }, body) => {
      try {
        expect(parseRequest(request, decodeRequest(body))).toBeTypeOf('object');
      } catch (error: any) {
        expect(error).toBeInstanceOf(OffshootError);
        expect([error.code, error.message.length < 1600]).toEqual(['invalid_request', true]);
      }
    },
  );
  fc.assert(property, { seed: 1, numRuns: 3000 });
});

test('a query is checked as strictly as a body', () => {
  const parse = (query: string) =>
    parseQuery(streamRoutes.upload.query, `/v1/file/content?${query}`);
  expect(parse('id=a&path=%2Fa%20b%3F&mode=755')).toEqual({ id: 'a', path: '/a b?', mode: 0o755 });
  expect(() => parse('id=a&path=x&path=y')).toThrow('"path" is given twice');
  expect(() => parse('id=a&path=x&mode=999')).toThrow('must be octal');
  expect(() => parse('id=a&path=x&append=1')).toThrow('unknown field "append"');
});
