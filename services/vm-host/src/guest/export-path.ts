import { createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { MAX_ARTIFACT_BYTES, OffshootError, type BlobRef } from '@offshoot/contracts';
import { readFileStream, type GuestClient } from '@offshoot/guest-client';
import { Tool, ToolFailure } from './tool';

/** Stores the file that `write` makes. */
export type Publish = (write: (path: string) => Promise<void>) => Promise<BlobRef>;

async function* bounded(pieces: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let bytes = 0;
  for await (const piece of pieces) {
    if ((bytes += piece.length) > MAX_ARTIFACT_BYTES) throw tooLarge();
    yield piece;
  }
}

const tooLarge = () =>
  new OffshootError('too_large', `an artifact holds at most ${MAX_ARTIFACT_BYTES / 2 ** 30} GiB`);

/** Copies a guest's file, or a tar of its folder, to the object store. */
export async function exportPath(
  guest: GuestClient,
  asked: { path: string; user?: string },
  publish: Publish,
) {
  const { entry } = await guest.call('file.stat', { ...asked, follow: true });
  const path = entry.path.slice(0, 4096);
  const isFolder = entry.type === 'directory';
  if (entry.sizeBytes > MAX_ARTIFACT_BYTES) throw tooLarge();
  const blob = await publish(async (scratch) => {
    const tool = isFolder ? await Tool.start(guest, ['pack', path]) : undefined;
    try {
      const pieces = tool?.output() ?? readFileStream(guest, { path });
      await pipeline(bounded(pieces), createWriteStream(scratch));
    } catch (error) {
      await tool?.kill();
      throw error instanceof ToolFailure
        ? new OffshootError('invalid_request', error.message)
        : error;
    }
  });
  return { blob, path, isFolder };
}
