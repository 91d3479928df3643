import { createCipheriv, createHash } from 'node:crypto';
import { lstatSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { OffshootError, type BlobRef } from '@offshoot/contracts';
import { CHUNK_BYTES, type Origin } from './chunks';

export interface FakeCall {
  digest: string;
  /** The first chunk, and the number of them. */
  span: [number, number];
  fresh: boolean;
}

/** For tests: blobs in memory, and a record of what was asked. */
export class FakeOrigin {
  readonly calls: FakeCall[] = [];
  readonly contents = new Map<string, Buffer>();
  /** Awaited before each piece, with its offset in the blob. */
  gate: (digest: string, offset: number) => Promise<void> | void = () => undefined;

  readonly origin: Origin = (...args) => this.read(...args);

  /** The same seed gives the same bytes in any process. */
  make(seed: number, chunks: number): BlobRef {
    const cipher = createCipheriv('aes-128-ctr', Buffer.alloc(16, seed), Buffer.alloc(16));
    return this.add(cipher.update(Buffer.alloc(Math.round(chunks * CHUNK_BYTES))));
  }

  add(content: Buffer): BlobRef {
    const digest = `sha256:${createHash('sha256').update(content).digest('hex')}`;
    this.contents.set(digest, content);
    return { digest, sizeBytes: content.length };
  }

  slice({ digest }: BlobRef, offset: number, length: number): Buffer {
    const content = this.contents.get(digest);
    if (!content) throw new OffshootError('not_found', `there is no blob ${digest}`);
    return content.subarray(offset, offset + length);
  }

  chunk(blob: BlobRef, chunk: number): Buffer {
    return this.slice(blob, chunk * CHUNK_BYTES, CHUNK_BYTES);
  }

  private async *read(...[blob, offset, length, , fresh = false]: Parameters<Origin>) {
    const span: [number, number] = [offset / CHUNK_BYTES, Math.ceil(length / CHUNK_BYTES)];
    this.calls.push({ digest: blob.digest, span, fresh });
    const bytes = this.slice(blob, offset, length);
    // Pieces smaller and larger than a chunk, which never line up with one.
    for (let at = 0, size = 50_000; at < bytes.length; at += size, size = 350_000 - size) {
      await this.gate(blob.digest, offset + at);
      yield bytes.subarray(at, at + size);
    }
  }
}

/** What blockd would take from a chunk's file, written apart from the cache's own reader. */
export function readAsBlockd(dir: string, blob: BlobRef, chunk: number): Buffer | undefined {
  const name = `${blob.digest.slice(7)}/${chunk}`;
  try {
    const file = readFileSync(join(dir, name));
    const bytes = file.subarray(0, -4);
    const sum = crc32(Buffer.concat([Buffer.from(name), bytes]));
    return sum === file.readUInt32LE(bytes.length) ? bytes : undefined;
  } catch {
    // Missing, or too short for a checksum.
    return undefined;
  }
}

/** The blocks that a folder takes, as `du` counts them. Nothing may change it meanwhile. */
export function diskUse(dir: string): number {
  const paths = ['.', ...readdirSync(dir, { recursive: true, encoding: 'utf8' })];
  return paths.reduce((sum, path) => sum + lstatSync(join(dir, path)).blocks * 512, 0);
}
