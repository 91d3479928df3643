import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Expander } from './expander';
import { parseBody, parseWord, splitWords } from './word';

const variables = new Map(Object.entries({ file: 'a/b.tar.gz', empty: '', é: 'accent' }));
const expand = (text, escape?) => new Expander().expand(parseWord(text, escape), variables);

test.each([
  ['$file ${file}x $filex $é', 'a/b.tar.gz a/b.tar.gzx  accent'],
  [`'$file' "$file" \\$file "\\$x \\" \\n" a\\ b`, '$file a/b.tar.gz $file $x " \\n a b'],
  ['$ $. $1a $$', '$ $. a '],
  ['${empty:-d} ${empty-d} ${unset-d} ${unset:-${empty:-"a }"}}', 'd  d a }'],
  ['${empty:+y} ${empty+y} ${file:+y} ${unset+y}', ' y y '],
  ['${file:?} ${empty?}', 'a/b.tar.gz '],
  ['${file#*.} ${file##*.} ${file%.*} ${file%%.*} ${file#x}', 'tar.gz gz a/b.tar a/b a/b.tar.gz'],
  [
    '${file/./-} ${file//./-} ${file/?\\//} ${file//a*r/$é}',
    'a/b-tar.gz a/b-tar-gz b.tar.gz accent.gz',
  ],
  ['${file#\\*} ${empty/*/x} ${constructor}', 'a/b.tar.gz x '],
])('%s', (text, expected) => expect(expand(text)).toBe(expected));

test.each([
  ['${unset:?set it}', /unset has no value: "set it"/],
  ['${empty:?}', /empty has no value$/],
  ['${file', /lacks a closing }/],
  ['${file:-x', /lacks a closing }/],
  ['${file/a}', /lacks a closing \//],
  ['${} ', /bad substitution/],
  ['${file:1:2}', /bad substitution/],
  ["it's", /lacks a closing '/],
  ['"a', /lacks a closing "/],
  ['${a:-'.repeat(100), /nests over 32/],
])('%s is refused', (text, message) => expect(() => expand(text)).toThrow(message));

test('another escape leaves backslashes alone', () => {
  expect(expand('c:\\dir `$file', '`')).toBe('c:\\dir $file');
});

test("a heredoc's body keeps its quotes", () => {
  expect(new Expander().expand(parseBody(`it's "$é" \\$é`), variables)).toBe(`it's "accent" $é`);
});

test('words are split outside quotes and escapes', () => {
  expect(splitWords(` a="b c"  'd\\' e\\ f\tg`, '\\')).toEqual(['a="b c"', "'d\\'", 'e\\ f', 'g']);
});

test('a pattern that would backtrack for ever ends, and so does endless growth', () => {
  const long = new Map([['a', 'a'.repeat(2000)]]);
  expect(new Expander().expand(parseWord(`\${a##${'*a'.repeat(20)}b}`), long)).toHaveLength(2000);
  expect(() => new Expander().expand(parseWord('${a//a/$a}'), long)).toThrow(/grows beyond/);
  const expander = new Expander();
  const many = () =>
    Array.from({ length: 100 }, () => expander.expand(parseWord('$a'.repeat(100)), long));
  expect(many).toThrow(/too much work/);
});

test('any text survives escaping, in quotes or out of them', () => {
  fc.assert(
    fc.property(fc.string({ unit: 'grapheme' }), (text) => {
      expect(expand(text.replace(/[$'"\\]/g, '\\$&'))).toBe(text);
      expect(expand(`"${text.replace(/[$"\\]/g, '\\$&')}"`)).toBe(text);
    }),
    { seed: 1, numRuns: 300 },
  );
});
