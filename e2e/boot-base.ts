// Vitest runs this once, before any end-to-end test. A boot takes longer than most tests, so stacks share one.
import { cp, mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { BOOTED_STORE, startStack, waitFor } from '@offshoot/testing';
import { sharedBoots } from './bench/stored';

export default async function setUp() {
  // It is called for each project of a run.
  if (process.env[BOOTED_STORE]) return undefined;
  const store = await mkdtemp(join(tmpdir(), 'offshoot-booted-'));
  const stack = await startStack({ env: { OFFSHOOT_POOL_SIZE: '0' } });
  try {
    await stack.client.call('template.prepare', { images: ['base'], waitMs: 3600_000 });
    await waitFor(() => sharedBoots(stack.home).length > 0);
  } finally {
    await stack.stop(() => cp(join(stack.home, 'store'), store, { recursive: true }));
  }
  process.env[BOOTED_STORE] = store;
  return () => rm(store, { recursive: true, force: true });
}
