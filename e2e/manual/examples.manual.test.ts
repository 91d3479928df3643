// Runs each page's tested examples in their order, on a new stack whose network leads nowhere.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { Namespace, startStack } from '@offshoot/testing';
import { pythonClients } from '../python';
import { PAGES, type Page } from './pages';

const obstacle = Namespace.obstacle();
const A_TEST = 'import unittest\nclass It(unittest.TestCase):\n  def test(self): pass\n';

/** Gives an example what its page takes for granted. */
function scriptOf({ examples }: Page): string {
  const blocks = examples.filter(({ isTested }) => isTested);
  const shell = blocks.flatMap(({ language, text }) => (language === 'sh' ? text : [])).join('\n');
  const needsId = shell.includes('$id') && !shell.includes('id=');
  const program = blocks
    .flatMap(({ language, text }) => (language === 'sh' ? [] : text))
    .join('\n');
  return [
    'offshoot() { node "$ROOT/bin/offshoot.js" "$@"; }',
    'npx() { "$@"; }',
    'eval "$(offshoot env)"',
    needsId && 'id=$(offshoot create base)',
    shell,
    program && `cat >example.mts <<'END'\n${program}\nEND`,
    program && 'node_modules/.bin/tsx --tsconfig "$ROOT/tsconfig.base.json" example.mts',
  ]
    .filter(Boolean)
    .join('\n');
}

for (const page of PAGES.filter(({ examples }) => examples.some(({ isTested }) => isTested))) {
  test.concurrent(page.path, async ({ skip }) => {
    skip(obstacle !== null, obstacle ?? '');
    const script = scriptOf(page);
    const namespace = await Namespace.create();
    const stack = await startStack({
      booted: true,
      nodes: script.includes('--spread') ? 2 : 1,
      namespace,
      env: { OFFSHOOT_NETWORK: 'on', OFFSHOOT_POOL_SIZE: '1' },
    });
    try {
      const cwd = join(stack.home, 'example');
      mkdirSync(join(cwd, 'project'), { recursive: true });
      symlinkSync(join(checkoutRoot(), 'node_modules'), join(cwd, 'node_modules'));
      writeFileSync(join(cwd, 'project/test_it.py'), A_TEST);
      const [program, ...words] = [...namespace.enter, 'bash', '-exo', 'pipefail', '-c', script];
      const env = {
        ...stack.env,
        ROOT: checkoutRoot(),
        PYTHONPATH: await pythonClients(),
        GITHUB_TOKEN: 'not a real token',
        HTTP_PROXY: undefined,
        HTTPS_PROXY: undefined,
      };
      const bash = spawn(program!, words, { cwd, env, stdio: ['ignore', 'ignore', 'pipe'] });
      const [said, [code]] = await Promise.all([text(bash.stderr), once(bash, 'exit')]);
      expect(code, said.slice(-2000)).toBe(0);
    } finally {
      await stack.stop();
      namespace.close();
    }
  });
}
