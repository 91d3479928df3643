import { expect, test } from 'vitest';
import { Lifecycle } from './lifecycle';

test('a start that was placed on an earlier process is refused, and may be retried', async () => {
  const lifecycle = new Lifecycle({ incarnation: 'later' } as any);
  const from = { snapshotId: 'a', originId: 'n' };
  const start = { sandboxId: 's', epoch: 1, project: 'p', from, clone: null };
  await expect(lifecycle.start({ ...start, incarnation: 'earlier' })).rejects.toMatchObject({
    code: 'unavailable',
    retryable: true,
  });
});
