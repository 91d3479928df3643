import { randomBytes } from 'node:crypto';
import { mkdir, open, rename, rm } from 'node:fs/promises';
import { dirname, resolve } from 'node:path';

const TEMPORARY_SUFFIX = '.partial';

/** True for what a crash in `writeDurably` leaves behind. Such a file is safe to delete. */
export const isTemporary = (name: string): boolean => name.endsWith(TEMPORARY_SUFFIX);

/** Syncs a file, or a folder's list of names. */
export async function syncPath(path: string): Promise<void> {
  const handle = await open(path, 'r');
  try {
    await handle.sync();
  } finally {
    await handle.close();
  }
}

/** Makes a private folder and its parents, such that they survive a power cut. */
export async function makeDirDurably(path: string): Promise<void> {
  const first = await mkdir(resolve(path), { recursive: true, mode: 0o700 });
  if (first === undefined) return;
  for (let dir = resolve(path); dir !== dirname(first); dir = dirname(dir)) {
    await syncPath(dirname(dir));
  }
}

/**
 * Replaces a file. After a power cut it holds the old content or all of the new, and once this
 * returns, the new. If `content` throws, the old content stays. So it does until `after`,
 * which lets the syncs that must come first run beside this one.
 */
export async function writeDurably(
  path: string,
  content: string | Uint8Array | AsyncIterable<Uint8Array>,
  after?: () => Promise<void>,
): Promise<void> {
  const temporary = `${path}.${randomBytes(6).toString('hex')}${TEMPORARY_SUFFIX}`;
  const file = await open(temporary, 'wx', 0o600);
  try {
    if (typeof content === 'string' || content instanceof Uint8Array) await file.writeFile(content);
    else for await (const chunk of content) await file.writeFile(chunk);
    await Promise.all([file.sync(), after?.()]);
    await rename(temporary, path);
  } catch (error) {
    await rm(temporary, { force: true });
    throw error;
  } finally {
    await file.close();
  }
  await syncPath(dirname(path));
}

/** Deletes a file for good. A missing file is no error. */
export async function removeDurably(path: string): Promise<void> {
  await rm(path, { force: true });
  await syncPath(dirname(path));
}
