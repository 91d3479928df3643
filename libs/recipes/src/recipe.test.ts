import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { pipVariables } from './package-settings';
import { loadRecipes } from './recipe';

let dir: string;
beforeEach(() => void (dir = mkdtempSync(join(tmpdir(), 'recipes-'))));
afterEach(() => rmSync(dir, { recursive: true }));

function write(path: string, text: string) {
  mkdirSync(dirname(join(dir, path)), { recursive: true });
  writeFileSync(join(dir, path), text);
}
const define = (name: string, fields: object) =>
  write(`${name}/recipe.json`, JSON.stringify({ version: 1, extends: 'base', ...fields }));
const load = (name: string) => loadRecipes(dir).find((each) => each.name === name)!;

test('a recipe inherits sizes, variables and commands, but no names', () => {
  define('low', { aliases: ['l'], memoryMib: 1024, vcpus: 2, env: { A: '1', B: '1' }, start: 'x' });
  define('high', { extends: 'low', vcpus: 4, env: { B: '2' } });
  expect(load('high')).toMatchObject({
    aliases: [],
    memoryMib: 1024,
    vcpus: 4,
    env: { A: '1', B: '2' },
    start: 'x',
    parent: { name: 'low', parent: null },
  });
});

test('its key follows what its layers are made from, and nothing else', () => {
  define('low', {});
  define('high', { extends: 'low' });
  const keys = [load('high').key];
  for (const path of ['low/packages.txt', 'high/customize.sh', 'high/files/a/b']) {
    for (const text of ['one', 'two']) {
      write(path, text);
      keys.push(load('high').key);
    }
  }
  expect(new Set(keys).size).toBe(7);
  define('high', { extends: 'low', memoryMib: 2048 });
  expect(load('high').key).toBe(keys.at(-1));
});

test.each([
  [{ memory: 1 }, /odd\/recipe.json is not valid.*"memory"/],
  [{ version: 2 }, /version/],
  [{ extends: 'nothing' }, /there is no recipe "nothing"/],
  [{ extends: 'odd' }, /extends itself/],
  [{ aliases: ['base'] }, /already a template "base"/],
  [{ readyTimeoutMs: 5 }, /goes with "ready"/],
])('%j is refused', (fields, message) => {
  define('odd', fields);
  expect(() => loadRecipes(dir)).toThrow(message);
});

test('a link among its files is refused', () => {
  define('odd', {});
  write('odd/files/a', '');
  symlinkSync('a', join(dir, 'odd/files/b'));
  expect(() => loadRecipes(dir)).toThrow(/files\/b is no plain file/);
});

test("of pip's settings, those that reach an index are carried over, the environment's last", () => {
  const listing = [
    ":env:.index-url='http://a.test'",
    ":env:.find-links='/wheels'",
    "global.index-url='http://b.test'",
    "global.extra-index-url='\\nhttp://c.test\\nhttp://d.test'",
  ];
  expect(pipVariables(listing.join('\n'))).toEqual({
    PIP_INDEX_URL: 'http://a.test',
    PIP_EXTRA_INDEX_URL: 'http://c.test http://d.test',
  });
});
