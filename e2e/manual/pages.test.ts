import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { parse } from 'shell-quote';
import { describe, expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { commandRunBy } from '@offshoot/cli';
import { PAGES, type Page } from './pages';

const targetsOf = ({ path, links }: Page) =>
  links
    .filter((link) => !/^\w+:/.test(link))
    .map((link) => link.split('#'))
    .map(([file, anchor]) => ({ file: file ? join(dirname(path), file) : path, anchor }));

/** The words of each `offshoot` command in its shell examples, up to the shell's next operator. */
const commandsOf = ({ examples }: Page) =>
  examples
    .filter(({ language }) => language === 'sh')
    .flatMap(({ text }) => [...text.replaceAll('\\\n', '').matchAll(/(?:^|npx )offshoot (.*)/gm)])
    .map(([, line]) => parse(line!.replace(/\)"$/, ''), () => 'a1'))
    .map((words) => {
      const end = words.findIndex((word) => typeof word !== 'string' && !('pattern' in word));
      return words.slice(0, end < 0 ? undefined : end).map((it: any) => it.pattern ?? it);
    });

describe.each(PAGES)('$path', (page) => {
  test('has no broken link', () => {
    const broken = targetsOf(page).filter(({ file, anchor }) =>
      anchor
        ? !PAGES.find(({ path }) => path === file)?.anchors.includes(anchor)
        : !existsSync(join(checkoutRoot(), file)),
    );
    expect(broken).toEqual([]);
  });

  for (const words of commandsOf(page)) {
    test(`offshoot ${words.join(' ')}`, async () => {
      expect(words.join(' ')).toContain(await commandRunBy(words));
    });
  }
});

test('each page is in a table of contents', () => {
  const listed = PAGES.filter(({ path }) => path.endsWith('README.md')).flatMap(targetsOf);
  const paths = PAGES.map(({ path }) => path);
  expect(paths.filter((path) => !listed.some(({ file }) => file === path))).toEqual(['README.md']);
});
