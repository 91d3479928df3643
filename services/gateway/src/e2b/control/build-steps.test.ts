import { expect, test } from 'vitest';
import { buildOf, recipe } from './build-steps';

const requestOf = (given) => buildOf(recipe.parse(given), new Map([['hash', 'digest']])).request;
const copy = (...args) => ({ type: 'COPY', args, filesHash: 'hash' });

test.each([
  ['site', 'site', 'site'],
  ['site/*', 'v1.2', 'site'],
  ['src/**/*.{js,ts}', 'src', 'src'],
  ['*.txt', './', '.'],
  ['target/*.jar', 'app.jar', 'target/*.jar'],
])('a copy of %s to %s takes %s', (source, destination, taken) => {
  expect(requestOf({ steps: [copy(source, destination)] }).steps.at(-1).sources).toEqual([taken]);
});

test('copied files belong to the user of that moment, unless the step names one', () => {
  const steps = [
    copy('a', 'a'),
    { type: 'USER', args: ['root'] },
    copy('a', 'a'),
    copy('a', 'a', 'x:y', '0750'),
  ];
  const copies = requestOf({ steps }).steps.filter(({ type }) => type === 'copy');
  expect(copies).toMatchObject([
    { owner: 'user' },
    { owner: 'root' },
    { owner: 'x:y', mode: 0o750 },
  ]);
  expect(() => requestOf({ steps: [{ ...copy('a', 'a'), filesHash: 'other' }] })).toThrow(
    /step 1: its files/,
  );
});

test("a login goes to the image's registry alone", () => {
  const from = (fromImageRegistry) =>
    requestOf({ fromImage: 'registry.test:5000/a/b', fromImageRegistry });
  expect(from({ type: 'gcp', serviceAccountJson: '{}' }).auths).toEqual({
    'registry.test:5000': { username: '_json_key', password: '{}' },
  });
  expect(() => from({ type: 'aws', awsRegion: 'r' })).toThrow(/"aws" is not supported/);
});
