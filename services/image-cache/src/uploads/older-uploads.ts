import { createReadStream, existsSync } from 'node:fs';
import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode } from '@offshoot/contracts';
import { patiently } from '../patience';
import { parseName } from './shelf';
import type { Uploads } from './uploads';

/** Earlier releases kept whole uploads in this folder, and nowhere else. */
export async function adoptOlderUploads(
  dir: string,
  uploads: Pick<Uploads, 'receive'>,
  stopped: AbortSignal,
): Promise<void> {
  if (!existsSync(dir)) return;
  for (const name of await readdir(dir)) {
    const { project, digest } = parseName(name);
    const path = join(dir, name);
    const body = { [Symbol.asyncIterator]: () => createReadStream(path)[Symbol.asyncIterator]() };
    await patiently(stopped, () => uploads.receive(project, digest, body)).catch(
      (error: unknown) => {
        // Such a file would be refused now, and its sender is asked for it again.
        if (!hasCode(error, 'invalid_request', 'too_large', 'limit_exceeded')) throw error;
      },
    );
    await rm(path);
  }
  await rm(dir, { recursive: true });
}
