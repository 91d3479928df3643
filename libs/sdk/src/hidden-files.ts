import { readdir } from 'node:fs/promises';
import { describeBytes, OffshootError } from '@offshoot/contracts';
import type { Client, StreamOptions, UploadSource } from './types';

/** Uploads a local folder as a tar, unless the project has that already, and gives its digest. */
export async function uploadFolder(
  client: Client,
  folder: string,
  options?: StreamOptions,
): Promise<string> {
  const { create } = await import('tar');

  const pieces: Buffer[] = [];
  try {
    const names = (await readdir(folder)).sort().map((name) => `./${name}`);
    const archive = create(
      { cwd: folder, portable: true, strict: true, follow: true },
      names.length > 0 ? names : ['.'],
    );
    for await (const piece of archive) pieces.push(piece);
  } catch (cause) {
    throw new OffshootError(
      'invalid_request',
      `cannot read the folder ${folder}: ${(cause as Error).message}`,
    );
  }
  const source: UploadSource = { ...(await describeBytes(pieces)), open: () => pieces };
  await client.uploadMissing([source], options);
  return source.digest;
}
