import { createReadStream } from 'node:fs';
import { MAX_PREPARE_IMAGES } from '@offshoot/contracts';

const MAX_LIST_BYTES = 64 * 2 ** 20;

/** Reads a file, or stdin for `-`. */
export async function readImageList(path: string): Promise<string[]> {
  const name = path === '-' ? 'stdin' : path;
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  try {
    for await (const chunk of (path === '-'
      ? process.stdin
      : createReadStream(path)) as AsyncIterable<Buffer>) {
      if ((sizeBytes += chunk.length) > MAX_LIST_BYTES) throw new Error('it is over 64 MiB');
      chunks.push(chunk);
    }
    return parseImageList(Buffer.concat(chunks));
  } catch (cause) {
    throw new Error(`cannot read a list of images from ${name}: ${(cause as Error).message}`, {
      cause,
    });
  }
}

/** One image a line, each once, without blank lines and `#` comments. */
export function parseImageList(bytes: Buffer): string[] {
  const encoding = { fffe: 'utf-16le', feff: 'utf-16be' }[bytes.toString('hex', 0, 2)];
  const text = new TextDecoder(encoding).decode(bytes);
  if (text.includes('\0')) throw new Error('it is neither UTF-8 nor UTF-16 with a byte order mark');
  const images = text
    .split(/[\r\n]/)
    .map((line) => line.replace(/(^|\s)#.*/s, '').trim())
    .filter(Boolean);
  if (images.length === 0) throw new Error('it names none');
  return [...new Set(images)];
}

/** Splits a list into as few requests as will do, each with `maxBytes` of JSON for its images. */
export function batchesOf(images: string[], maxBytes: number): string[][] {
  const batches: string[][] = [];
  let bytes = 0;
  for (const image of images) {
    const size = Buffer.byteLength(JSON.stringify(image)) + 1;
    const last = batches.at(-1);
    if (last && last.length < MAX_PREPARE_IMAGES && bytes + size <= maxBytes) {
      last.push(image);
      bytes += size;
    } else {
      batches.push([image]);
      bytes = size;
    }
  }
  return batches;
}
