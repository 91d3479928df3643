import { execFileSync } from 'node:child_process';
import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { scratchDir } from '@offshoot/testing';

const PROGRAM = `
import { hasCode, Offshoot } from '@offshoot/sdk';

await using offshoot = await Offshoot.connect({ url: 'http://127.0.0.1:1', apiKey: 'k', retryForMs: 0 });
// @ts-expect-error A sandbox needs a template.
void (() => offshoot.sandbox.create({}));
// @ts-expect-error A handle fills its id in.
void (() => offshoot.sandbox.attach('s').pause({ id: 's' }));
try {
  for await (const { sizeMib } of offshoot.volume.list()) console.log(sizeMib.toFixed());
} catch (error) {
  console.log(hasCode(error, 'unavailable') && error.code);
}`;

test("the SDK's tarball has its types and runs, outside the checkout", () => {
  const [root, dir] = [checkoutRoot(), scratchDir(onTestFinished)];
  const run = (cwd: string, program: string, ...words: string[]) =>
    execFileSync(program, words, { cwd, encoding: 'utf8' }).trim();
  const installed = join(dir, 'node_modules/@offshoot/sdk');
  mkdirSync(installed, { recursive: true });
  run(
    installed,
    'tar',
    '--strip-components=1',
    '-xf',
    run(root, 'npm', 'run', '-s', 'pack:sdk', '--', dir),
  );
  for (const name of ['nats', 'zod', '@types'])
    symlinkSync(join(root, 'node_modules', name), join(dir, 'node_modules', name));
  writeFileSync(join(dir, 'main.mts'), PROGRAM);
  const flags =
    '--strict --module nodenext --target es2022 --lib es2023,esnext.disposable --types node';
  run(dir, join(root, 'node_modules/.bin/tsc'), ...flags.split(' '), 'main.mts');
  expect(run(dir, process.execPath, 'main.mjs')).toBe('unavailable');
});
