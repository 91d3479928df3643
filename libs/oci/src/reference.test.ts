import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseReference, registryName } from './reference';

const DIGEST = `sha256:${'ab'.repeat(32)}`;

test.each([
  ['python', 'docker.io/library/python:latest'],
  ['python:3.12', 'docker.io/library/python:3.12'],
  ['team/app:V1_x', 'docker.io/team/app:V1_x'],
  ['index.docker.io/python', 'docker.io/library/python:latest'],
  ['docker://team/a__b.c--d', 'docker.io/team/a__b.c--d:latest'],
  ['localhost/app', 'localhost/app:latest'],
  ['localhost:5000', 'docker.io/library/localhost:5000'],
  ['oci:5000/app', 'oci:5000/app:latest'],
  ['Registry.Example:5000/a/b/c:1', 'registry.example:5000/a/b/c:1'],
  ['[::1]:5000/app', '[::1]:5000/app:latest'],
  [`app@${DIGEST}`, `docker.io/library/app@${DIGEST}`],
  [`app:1@${DIGEST}`, `docker.io/library/app@${DIGEST}`],
])('%s is %s', (text, canonical) => {
  expect(parseReference(text).canonical).toBe(canonical);
});

test.each([
  ['', /repository/],
  ['Python', /lower-case/],
  ['app:', /tag/],
  ['app:a b', /tag/],
  ['a.example/../b', /repository/],
  ['a.example/b?c', /repository/],
  ['a.example:99999/b', /host/],
  ['a.example#/b', /host/],
  ['https://a.example/b', /scheme/],
  ['app@sha256:abc', /64 hex/],
  ['oci:/images/app', /template pull/],
  ['a'.repeat(300), /255/],
  ['a'.repeat(600), /512/],
])('%j is refused', (text, why) => {
  expect(() => parseReference(text)).toThrow(
    expect.objectContaining({ code: 'invalid_request', message: expect.stringMatching(why) }),
  );
});

test('a password in a reference is not repeated', () => {
  for (const text of ['me:hunter2@a.example/b', 'https://me:hunter2/x@y@a.example/b']) {
    expect(() => parseReference(text)).toThrow(/^(?!.*hunter2).*credentials/);
  }
});

test('the keys of a config file name registries', () => {
  expect(registryName('https://index.docker.io/v1/')).toBe('docker.io');
  expect(registryName('http://A.example:5000/v2/')).toBe('a.example:5000');
});

test('any text is refused, or has a canonical form that is safe in a URL and means itself', () => {
  const part = fc.constantFrom(
    ...'a B 1 . : / @ _ - [::1] localhost docker.io ? % \\ \n'.split(' '),
    DIGEST,
  );
  fc.assert(
    fc.property(fc.array(part, { maxLength: 8 }), (parts) => {
      let parsed;
      try {
        parsed = parseReference(parts.join(''));
      } catch (error: any) {
        return void expect(error.code).toBe('invalid_request');
      }
      expect(parseReference(parsed.canonical).canonical).toBe(parsed.canonical);
      expect(new URL(`https://${parsed.registry}/${parsed.repository}`).pathname).toBe(
        `/${parsed.repository}`,
      );
    }),
    { seed: 1, numRuns: 3000 },
  );
});
