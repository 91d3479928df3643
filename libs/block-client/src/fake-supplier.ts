/** A supplier of blobs from memory, for tests. Not part of the library. */
import { createHash } from 'node:crypto';
import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { blobPath, CHUNK_BYTES, type BlobSupplier } from './blobs';
import type { BlobRange, BlobRef } from './types';

interface Asked {
  digest: string;
  chunk: number;
  damaged: boolean;
}

export class FakeSupplier implements BlobSupplier {
  readonly asked: Asked[] = [];
  readonly recent = new Set<number>();
  /** Decides each answer, given the right one. */
  answer = (bytes: Buffer): Buffer | Promise<Buffer> => bytes;
  private readonly blobs = new Map<string, Buffer>();

  constructor(readonly dir: string) {}

  /** Gives the blob's name as a layer. */
  add(bytes: Buffer): string {
    const digest = `sha256:${createHash('sha256').update(bytes).digest('hex')}`;
    this.blobs.set(digest, bytes);
    return blobPath({ digest, sizeBytes: bytes.length });
  }

  async supply({ digest }: BlobRef, chunk: number, damaged: boolean): Promise<Buffer> {
    this.asked.push({ digest, chunk, damaged });
    return this.answer(this.chunk(digest, chunk));
  }

  touched(_digest: string, chunks: number[]): void {
    for (const chunk of chunks) this.recent.add(chunk);
  }

  /** Answers nothing until the returned function is called. */
  stall(): () => void {
    let resume = () => {};
    const resumed = new Promise<void>((resolve) => (resume = resolve));
    this.answer = (bytes) => resumed.then(() => bytes);
    this.asked.length = 0;
    return resume;
  }

  /** Writes the files of a range's chunks, as a node's cache would, and gives their paths. */
  async cache({ digest, offset, length }: BlobRange): Promise<string[]> {
    const hex = digest.slice('sha256:'.length);
    await mkdir(join(this.dir, hex), { recursive: true });
    const paths = [];
    for (let chunk = offset / CHUNK_BYTES; chunk * CHUNK_BYTES < offset + length; chunk++) {
      const [name, bytes, sum] = [`${hex}/${chunk}`, this.chunk(digest, chunk), Buffer.alloc(4)];
      sum.writeUInt32LE(crc32(bytes, crc32(name)));
      await writeFile(join(this.dir, name), Buffer.concat([bytes, sum]));
      paths.push(join(this.dir, name));
    }
    return paths;
  }

  private chunk(digest: string, chunk: number): Buffer {
    const blob = this.blobs.get(digest);
    if (!blob) throw new Error(`there is no blob ${digest}`);
    return blob.subarray(chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES);
  }
}
