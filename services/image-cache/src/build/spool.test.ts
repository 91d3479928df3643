import { statfs } from 'node:fs/promises';
import { Readable } from 'node:stream';
import { scratchDir } from '@offshoot/testing';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Spool } from './spool';

vi.mock('node:fs/promises', async (real) => ({ ...(await real<object>()), statfs: vi.fn() }));

test("a spool leaves the disk's reserve free", async () => {
  const spool = new Spool(scratchDir(onTestFinished), 'it', 2 ** 30, new AbortController().signal);
  const keep = (freeMib) => {
    vi.mocked(statfs).mockResolvedValue({ bavail: freeMib, blocks: 1e5, bsize: 2 ** 20 } as any);
    return spool.keep(Readable.from([Buffer.from('a')]));
  };
  await keep(1025);
  await expect(keep(1024)).rejects.toMatchObject({ code: 'no_space' });
});
