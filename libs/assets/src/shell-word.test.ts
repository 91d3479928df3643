import { execFileSync } from 'node:child_process';
import fc from 'fast-check';
import { expect, it } from 'vitest';
import { shellWord } from './shell-word';

it('quotes any text for a shell', () => {
  const values = fc.sample(fc.stringMatching(/^['"$`\\ \n!*a;]*$/), { seed: 1, numRuns: 100 });
  const script = `printf '%s\\0' ${values.map(shellWord).join(' ')}`;
  expect(execFileSync('sh', ['-c', script]).toString().split('\0').slice(0, -1)).toEqual(values);
});
