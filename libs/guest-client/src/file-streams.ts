import { Readable, Writable } from 'node:stream';
import type { GuestClient } from './client';
import { GuestError } from './errors';
import { MAX_CHUNK_BYTES } from './operations';

const WRITES_IN_FLIGHT = 4;

/** A guest file's bytes from `offset` to its end, fetched as they are consumed. */
export function readFileStream(
  client: GuestClient,
  { path, user, offset = 0 }: { path: string; user?: string; offset?: number },
): Readable {
  async function* chunks() {
    for (;;) {
      const params = { path, user, offset, length: MAX_CHUNK_BYTES };
      const { payload, eof } = await client.call('file.read', params);
      if (payload.length > 0) yield payload;
      if (eof) return;
      if (payload.length === 0) throw new GuestError('protocol', 'file.read made no progress');
      offset += payload.length;
    }
  }
  return Readable.from(chunks(), { objectMode: false, highWaterMark: MAX_CHUNK_BYTES });
}

/**
 * Creates or replaces a guest file. `finish` means that the guest has every byte, and `close` that no
 * write is still on its way.
 */
export function writeFileStream(
  client: GuestClient,
  { path, user, mode }: { path: string; user?: string; mode?: number },
): Writable {
  const inFlight: Promise<unknown>[] = [];
  let settled: Promise<unknown> = Promise.resolve();
  let offset = 0;
  let created = false;

  async function send(payload: Buffer): Promise<void> {
    const truncate = !created;
    created = true;
    const write = client.call('file.write', { path, user, mode, offset, truncate }, { payload });
    offset += payload.length;
    settled = Promise.allSettled([settled, write]).then(() => undefined);
    // Writes land in any order, so none may start before the truncation is done.
    if (truncate) return void (await write);
    write.catch((error: Error) => stream.destroy(error));
    inFlight.push(write);
    if (inFlight.length >= WRITES_IN_FLIGHT) await inFlight.shift();
  }

  async function sendAll(chunks: Buffer[]): Promise<void> {
    // A copy, since the writer may reuse its buffer while a resend still needs these bytes.
    const bytes = Buffer.concat(chunks);
    for (let start = 0; start < bytes.length && !stream.destroyed; start += MAX_CHUNK_BYTES) {
      await send(bytes.subarray(start, start + MAX_CHUNK_BYTES));
    }
  }

  const stream: Writable = new Writable({
    highWaterMark: MAX_CHUNK_BYTES,
    writev(chunks, done) {
      sendAll(chunks.map(({ chunk }) => chunk as Buffer)).then(() => done(), done);
    },
    final(done) {
      Promise.all(created ? inFlight : [send(Buffer.alloc(0))]).then(() => done(), done);
    },
    destroy(error, done) {
      void settled.then(() => done(error));
    },
  });
  return stream;
}
