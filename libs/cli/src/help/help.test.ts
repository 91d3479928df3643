import { parse } from 'shell-quote';
import { expect, test } from 'vitest';
import { makeProgram } from '../program';
import { similar } from './advice';
import { candidates } from './completion';
import { allCommands, EXAMPLES, examplesOf, pathOf } from './examples';
import { expand } from './prefixes';
import { commandRunBy } from './surface';

test("every command's help has an example", () => {
  const commands = allCommands(makeProgram().program);
  expect(commands.length).toBeGreaterThan(80);
  expect(commands.filter((it) => examplesOf(it).length === 0).map(pathOf)).toEqual([]);
});

test.each(EXAMPLES)('`offshoot %s` parses', async (line) => {
  const words = parse(line).map((word: any) => word.pattern ?? word);
  expect(`${line} `.startsWith(`${await commandRunBy(words)} `)).toBe(true);
});

test.each([
  ['pa', ['pause']],
  ['template p', ['pull', 'prepare']],
  ['create ', ['template-1']],
  ['create base --on-t', ['--on-timeout']],
  ['create --on-timeout ', ['pause', 'delete']],
  ['create --memory 512 t', ['template-1']],
  ['rm sandbox-1 ', ['sandbox-1']],
  ['group rm ', ['group-1']],
  ['port url ', ['sandbox-1']],
  ['resume x --node ', ['node-1']],
  ['volume rm ', ['volume-1']],
  ['volume create ', []],
  ['completion ', ['bash', 'zsh', 'fish']],
  ['exec x -- ', []],
  ['cp ', []],
])('completes "%s"', async (line, expected) => {
  const lookUp = async (kind) => [`${kind}-1`, '$(touch hostile)', 'two words'];
  expect(await candidates(makeProgram().program, line.split(' '), lookUp)).toEqual(expected);
});

test('a prefix becomes the one id that it starts, in any letter case', () => {
  const all = ['abc123', 'abd456', 'abd789'];
  expect([expand('ABC', 'sandbox', all), expand('fff', 'sandbox', all)]).toEqual(['abc123', 'fff']);
  expect(() => expand('abd', 'sandbox', all)).toThrow(/abd456, abd789: give more/);
});

test('suggests only what is close', () => {
  expect(similar('bsae', ['base', 'desktop', 'pi'])).toEqual(['base']);
  expect(similar('xy', ['base', 'pi'])).toEqual([]);
});
