import { lstatSync, mkdirSync, readdirSync, rmSync, statfsSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { CHUNK_BYTES, CRC_BYTES } from './chunks';
import { Ledger } from './ledger';

const FULL_FILE_BYTES = CHUNK_BYTES + CRC_BYTES;
const SECTOR_BYTES = 512;
export const USUAL_BLOCK_BYTES = 4096;

const remove = (path: string) => rmSync(path, { recursive: true, force: true });

/**
 * Finds what an earlier process left, and deletes all that is not a chunk. The files are the only
 * record, so no crash can leave a record that disagrees with them. It runs once, before any guest,
 * and synchronous calls are several times quicker.
 */
export function survey(dir: string): Ledger {
  mkdirSync(dir, { recursive: true, mode: 0o700 });
  // A network filesystem gives its size of transfer, which says nothing of what a file takes.
  const { bsize } = statfsSync(dir);
  const blockBytes = bsize > 64 * 1024 ? USUAL_BLOCK_BYTES : Math.max(bsize, USUAL_BLOCK_BYTES);
  const ledger = new Ledger(blockBytes, Math.max(blockBytes, statSync(dir).blocks * SECTOR_BYTES));

  const folders = readdirSync(dir).map((name) => ({ name, stats: lstatSync(join(dir, name)) }));
  // The blobs that gained a chunk last are the last to be evicted.
  for (const { name, stats } of folders.sort((a, b) => a.stats.mtimeMs - b.stats.mtimeMs)) {
    const path = join(dir, name);
    const chunks = stats.isDirectory() && /^[0-9a-f]{64}$/.test(name) ? chunksIn(path) : [];
    if (chunks.length === 0) remove(path);
    // Only a blob's last chunk is short, so one file in each folder needs a look.
    const last = chunks.reduce((most, chunk) => Math.max(most, chunk), 0);
    for (const chunk of chunks) {
      const key = `${name}/${chunk}`;
      const fileBytes = chunk === last ? lstatSync(join(dir, key)).size : FULL_FILE_BYTES;
      ledger.add(key, fileBytes, stats.blocks * SECTOR_BYTES);
      ledger.recency.add(key);
    }
  }
  return ledger;
}

function chunksIn(folder: string): number[] {
  const chunks: number[] = [];
  for (const entry of readdirSync(folder, { withFileTypes: true })) {
    if (entry.isFile() && /^(0|[1-9]\d{0,11})$/.test(entry.name)) chunks.push(Number(entry.name));
    else remove(join(folder, entry.name));
  }
  return chunks;
}
