import fc from 'fast-check';
import { expect, test } from 'vitest';
import { paired, parseSurvey } from './survey';

const record = (path: string) => `33188 0 0 1 2-3-4 ${path}\0\0`;

async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found: T[] = [];
  for await (const item of items) found.push(item);
  return found;
}

test("two surveys pair up by path, in the guest's order, however they are cut into pieces", async () => {
  const survey = (paths: string[]) =>
    parseSurvey([...paths.map(record).join('')].map((each) => Buffer.from(each, 'latin1')));
  const pairs = await all(
    paired(survey(['/a', '/a/\n\xff', '/a.b', '/c']), survey(['/a', '/a.b', '/b'])),
  );
  expect(pairs.map(({ path, before, after }) => [path, !!before, !!after])).toEqual([
    ['/a', true, true],
    ['/a/\n\xff', true, false],
    ['/a.b', true, true],
    ['/b', false, true],
    ['/c', true, false],
  ]);
});

test('whatever a guest writes gives entries or a clear error', async () => {
  const piece = fc.oneof(
    fc.constantFrom(record('/a'), '\0', '1 ', '/', 'x'.repeat(9000)),
    fc.string(),
  );
  await fc.assert(
    fc.asyncProperty(fc.array(piece), async (pieces) => {
      const outcome = await all(parseSurvey(pieces.map((each) => Buffer.from(each)))).catch(
        (error) => error,
      );
      if (!Array.isArray(outcome)) return void expect(outcome).toMatchObject({ code: 'corrupt' });
      for (const { path, sizeBytes } of outcome)
        expect([path[0], sizeBytes >= 0]).toEqual(['/', true]);
    }),
    { seed: 7, numRuns: 500 },
  );
});
