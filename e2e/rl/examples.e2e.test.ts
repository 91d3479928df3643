import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { startStack, type Stack } from '@offshoot/testing';
import { runExample } from '../clients/programs';

let stack: Stack;

beforeAll(async () => {
  stack = await startStack({ booted: true, env: { OFFSHOOT_POOL_SIZE: '2' } });
});
afterEach(async () => expect((await stack.client.call('sandbox.list', {})).sandboxes).toEqual([]));
afterAll(() => stack?.stop());

test('the tree search repairs the repository', async () => {
  const { stdout, stderr } = await runExample(stack, 'tree-search.ts');
  expect(stderr).toContain('0.50  as it came\n');
  expect(stderr).toContain('0.25  widen-spread.patch\n');
  expect(stdout).toBe('Reward 1 with divide-exactly.patch + sort-first.patch\n');
});
