import fc from 'fast-check';
import { expect, test } from 'vitest';
import { IgnoreRules } from './ignore';
import { globTokens, nameMatcher } from './pattern';

test.each([
  // The rules, what they ignore, and what they keep.
  ['*.log', 'a.log .log a.log/x', 'd/a.log a.logs'],
  ['**/*.log', 'a.log d/e/a.log', 'd/log'],
  ['**.log', 'a.log d/a.log', 'a.logs'],
  ['/build/\n./dist\nx/../out', 'build build/a dist out', 'd/build x'],
  ['a/**', 'a/b a/b/c', 'a ab'],
  ['a/**/z', 'a/z a/b/c/z/f', 'a/bz'],
  ['*/*/t?', 'a/b/t1', 'a/t1 a/b/t'],
  ['[a-c]x\n[^a]y\n\\*z', 'bx by *z', 'dx ay az'],
  ['*.md\n!README*.md\nREADME-secret.md', 'a.md README-secret.md', 'README.md'],
  ['*\n! src/*.py', 'a src src/a.c', 'src/a.py'],
  ['# a\n #b\n\n  c  ', '#b c', '#a a'],
  ['\uFEFFa\r\nb\r\n', 'a b', 'c'],
  ['a+(b)|$\né?', 'a+(b)|$ é😀', 'aab'],
  ['.\n/', '', 'a .a'],
])('%j', (text, ignored, kept) => {
  const rules = new IgnoreRules(text);
  const all = `${ignored} ${kept}`.trim().split(' ');
  expect(all.filter((path) => rules.ignores(path)).join(' ')).toBe(ignored);
});

test('bad rules are refused with their line', () => {
  expect(() => new IgnoreRules('a\n[b')).toThrow(
    '.dockerignore, line 2: the pattern "[b" is malformed',
  );
  expect(() => new IgnoreRules('!')).toThrow(/line 1: "!" needs a pattern/);
  expect(() => new IgnoreRules('a\n'.repeat(40_000))).toThrow(/more than 64 KiB/);
});

test('a pattern that would backtrack for ever ends', () => {
  expect(new IgnoreRules(`${'*a'.repeat(40)}[b]`).ignores('a'.repeat(250))).toBe(false);
});

test('repeated wildcards collapse, and a rule has a longest length', () => {
  expect(globTokens(`${'**/'.repeat(300)}?`, true)).toEqual(globTokens('**/?', true));
  expect(globTokens('a***', false)).toHaveLength(2);
  expect(() => new IgnoreRules(`${'**/'.repeat(21_000)}?`)).toThrow(/line 1: .* longer than 1024/);
});

test('each path has a budget, within which hundreds of plain rules stay', () => {
  const path = 'a'.repeat(250);
  for (const rule of ['*?'.repeat(400), `*[${'b'.repeat(1000)}]`]) {
    const costly = new IgnoreRules(`${rule}\n`.repeat(60));
    expect(() => costly.ignores(path)).toThrow('.dockerignore takes too much work');
  }
  const keeping = new IgnoreRules(`!${'*?'.repeat(400)}\n`.repeat(60));
  expect(() => keeping.mayKeepBelow(path)).toThrow('takes too much work');
  const plain = new IgnoreRules('**/*.py[cod]\n'.repeat(200));
  expect([plain.ignores(`${path}.py`), plain.ignores(`${path}.py`)]).toEqual([false, false]);
});

test("a source's glob matches one name, hidden or not", () => {
  expect(['a.c', '.c', 'a.cc'].filter(nameMatcher('*.c'))).toEqual(['a.c', '.c']);
});

test('fuzzed rules are refused or used, and no folder that keeps something is skipped', () => {
  const piece = fc.constantFrom(...'ab*?/![]^-\\.\n', '**', '\n!', '\n*\n');
  const names = fc.array(fc.constantFrom('a', 'b', 'ab'), { minLength: 2, maxLength: 4 });
  let keptBelow = 0;
  fc.assert(
    fc.property(fc.string({ unit: piece, maxLength: 10 }), names, (text, path) => {
      let rules;
      try {
        rules = new IgnoreRules(`*\n!${text}`);
      } catch (error) {
        expect(error).toMatchObject({ code: 'invalid_request' });
        return;
      }
      if (!rules.ignores(path[0]) || rules.ignores(path.join('/'))) return;
      keptBelow++;
      expect(rules.mayKeepBelow(path[0])).toBe(true);
    }),
    { seed: 1, numRuns: 3000 },
  );
  expect(keptBelow).toBeGreaterThan(0);
});
