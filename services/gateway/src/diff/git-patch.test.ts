import { execFileSync } from 'node:child_process';
import {
  lstatSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { patchOf, type Blob } from './git-patch';

const text = fc.array(
  fc.constantFrom('a', 'é', '\n', '\n', '\r\n', '\r', '\ufeff', '-- ', '\\', ' '),
  { maxLength: 30 },
);
const bytes = fc.oneof(
  text.map((parts) => Buffer.from(parts.join(''))),
  fc.uint8Array({ maxLength: 200 }).map((array) => Buffer.from(array)),
);
const blob: fc.Arbitrary<Blob | undefined> = fc.oneof(
  { weight: 4, arbitrary: fc.record({ mode: fc.constantFrom('100644', '100755'), bytes }) },
  fc
    .constantFrom('x', '../y z')
    .map((target) => ({ mode: '120000', bytes: Buffer.from(target) }) as const),
  fc.constant(undefined),
);
const ending = fc.string({
  unit: fc.constantFrom('a', ' ', '"', '\t', '\n', '\\', '\xff', '\xc3\xa9'),
  maxLength: 4,
});
const lines = (word: string, end: string): Blob => ({
  mode: '100644',
  bytes: Buffer.from(Array.from({ length: 1500 }, (_, n) => `${word} ${n}`).join('\n') + end),
});

test('git turns any files into any others with their patch', () => {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-patch-'));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const pathOf = (name: string) => Buffer.from(`${dir}/${name}`, 'latin1');
  const files = [
    ...fc.sample(fc.tuple(ending, blob, blob), { seed: 7, numRuns: 500 }),
    ['', lines('old', ''), lines('new', '\n')] as const,
    ['', undefined, lines('new', '')] as const,
    ['', lines('old', '\n'), undefined] as const,
  ].map(([end, before, after], index) => ({ name: `${index}-${end}`, before, after }));
  for (const { name, before } of files) {
    if (before?.mode === '120000') symlinkSync(before.bytes, pathOf(name));
    else if (before) writeFileSync(pathOf(name), before.bytes, { mode: parseInt(before.mode, 8) });
  }

  const input = files.map(({ name, before, after }) => patchOf(name, before, after)).join('');
  const env = { PATH: process.env.PATH, GIT_DIR: '/dev/null' };
  execFileSync('git', ['apply', '--whitespace=nowarn'], { cwd: dir, input, env });

  const found = readdirSync(dir, 'latin1').map((name) => {
    const stats = lstatSync(pathOf(name));
    if (stats.isSymbolicLink())
      return [name, { mode: '120000', bytes: readlinkSync(pathOf(name), 'buffer') }];
    return [
      name,
      { mode: stats.mode & 0o100 ? '100755' : '100644', bytes: readFileSync(pathOf(name)) },
    ];
  });
  expect(Object.fromEntries(found)).toEqual(
    Object.fromEntries(files.map(({ name, after }) => [name, after])),
  );
});
