import { createHash, randomUUID } from 'node:crypto';
import { appendFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import { syncPath } from '@offshoot/durable-fs';
import { isDiskFull } from '../disk-full';

/** A file that is still arriving. It holds no descriptor, since its sender may never come back. */
export class Arrival {
  readonly path: string;
  receivedBytes = 0;
  /** What it counts for against its project's limit. */
  reservedBytes = 0;
  lastWriteMs = Date.now();
  /** Known once it is verified. */
  digest = '';
  private readonly hash = createHash('sha256');

  constructor(
    dir: string,
    readonly project: string,
    private readonly expected: string | undefined,
    /** Among its project's arrivals. */
    readonly name: string = randomUUID(),
  ) {
    this.path = join(dir, randomUUID());
  }

  /** After a failure the file is of no use. */
  async append(bytes: Uint8Array): Promise<void> {
    this.lastWriteMs = Date.now();
    await appendFile(this.path, bytes, { mode: 0o600 }).catch((cause: unknown) => {
      if (!isDiskFull(cause)) throw cause;
      throw new OffshootError('no_space', "image-cache's disk has no room for this upload", {
        cause,
      });
    });
    this.hash.update(bytes);
    this.receivedBytes += bytes.length;
  }

  /** Checks the digest, and syncs: after a power cut a file's name is trusted. */
  async verify(): Promise<void> {
    const actual = (this.digest = `sha256:${this.hash.digest('hex')}`);
    if (actual !== (this.expected ?? actual)) {
      throw new OffshootError(
        'invalid_request',
        `the ${this.receivedBytes} bytes that arrived have the digest ${actual}, not ${this.expected}`,
      );
    }
    if (this.receivedBytes === 0) await appendFile(this.path, '', { mode: 0o600 });
    await syncPath(this.path);
  }

  remove(): Promise<void> {
    return rm(this.path, { force: true });
  }
}
