import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { checkoutRoot, run } from '@offshoot/assets';
import { startStack, type Stack } from '@offshoot/testing';
import { pythonPackages, runPython } from '../python';

let stack: Stack;
const example = (path: string) => join(checkoutRoot(), 'examples', path);

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_POOL_SIZE: '2' } });
});
afterEach(async () => expect((await stack.client.call('sandbox.list', {})).sandboxes).toEqual([]));
afterAll(() => stack?.stop());

test("the trainer's step in Python gets a reward for each patch", async () => {
  // The example's own Dockerfile downloads what a test's guest cannot.
  const context = join(stack.home, 'context');
  const packages = join(context, 'packages');
  cpSync(await pythonPackages(['pytest==8.3.5']), packages, { recursive: true });
  // Otherwise each grader compiles them, under emulation.
  await run('python3', ['-m', 'compileall', '-q', '--invalidation-mode=unchecked-hash', packages]);
  cpSync(example('repair/repo'), join(context, 'repo'), { recursive: true });
  const dockerfile = ['FROM base', 'COPY . /', 'ENV PYTHONPATH=/packages', 'WORKDIR /repo'];
  writeFileSync(join(context, 'Dockerfile'), dockerfile.join('\n'));
  await stack.cli('template', 'build', context, '--name', 'repair');

  const rewards = JSON.parse(await runPython(stack, example('rollouts.py'), 'repair'));
  expect(rewards).toEqual({ 'divide-exactly': 0.75, 'sort-first': 0.75, 'widen-spread': 0.25 });
});
