import { MAX_CHUNK_BYTES, OffshootError, type FileEntry, type ResultOf } from '@offshoot/contracts';
import { isWhole } from '../byte-streams';
import { throughPauses } from '../command-streams';
import { QUIET_WAIT_MS } from '../transport';
import type { Client, Feed, FileRef, StreamOptions } from '../types';
import { unlessOutOfReach } from './command';
import { invoke } from './methods';
import type { Orphans } from './orphans';

const DEFAULT_MAX_READ_BYTES = 64 * 2 ** 20;

export type FileOptions = StreamOptions & Pick<FileRef, 'user'>;
export type ReadOptions = FileOptions & {
  /** A longer file is `too_large`. The default is 64 MiB. */
  maxBytes?: number;
};
export type WriteOptions = FileOptions & { mode?: number };
export type Content = Uint8Array | string | AsyncIterable<Uint8Array>;

export async function readFile(
  client: Client,
  file: FileRef,
  { maxBytes = DEFAULT_MAX_READ_BYTES, ...options }: ReadOptions = {},
): Promise<Buffer> {
  if (!(maxBytes >= 0)) throw new OffshootError('invalid_request', '"maxBytes" must be 0 or more');
  const pieces: Buffer[] = [];
  for (let offset = 0; ;) {
    const page = await invoke(client, 'file.read', options, { ...file, offset });
    const piece = Buffer.from(page.data, 'base64');
    offset += piece.length;
    if (Math.max(offset, page.sizeBytes) > maxBytes) {
      throw new OffshootError('too_large', `${file.path} is over ${maxBytes} bytes`);
    }
    pieces.push(piece);
    if (page.eof || piece.length === 0) return Buffer.concat(pieces);
  }
}

/** What fits one message goes through the door for calls, which may be the only one. */
export async function writeFile(
  client: Client,
  file: FileRef,
  content: Content,
  options: WriteOptions = {},
): Promise<FileEntry> {
  if (isWhole(content) && Buffer.byteLength(content) <= MAX_CHUNK_BYTES) {
    const data = Buffer.from(content).toString('base64');
    return invoke(client, 'file.write', options, { ...file, data, encoding: 'base64' });
  }
  const { signal, traceparent, ...fields } = options;
  return client.upload({ ...fields, ...file }, content, { signal, traceparent });
}

/** `dropped` says that events came faster than they were read, and some are missing. */
export type FileEvent =
  ResultOf<'watch.read'>['events'][number] | { type: 'dropped'; path?: undefined };

export interface WatchHandle extends Feed<FileEvent> {
  readonly watchId: string;
}

export function watchHandle(
  client: Client,
  orphans: Orphans,
  watch: { id: string; watchId: string },
  { signal, traceparent }: StreamOptions,
): WatchHandle {
  const ended = new AbortController();
  let stopping: Promise<unknown> | undefined;
  let offset = 0;
  const stop = async () => {
    ended.abort();
    signal?.removeEventListener('abort', abandon);
    await (stopping ??= client.call('watch.stop', watch, { traceparent }).catch(unlessOutOfReach));
  };
  const abandon = () => orphans.undo(stop());
  signal?.addEventListener('abort', abandon);
  return {
    watchId: watch.watchId,
    async *[Symbol.asyncIterator]() {
      const options = { traceparent, signal: ended.signal };
      const read = () =>
        client.call('watch.read', { ...watch, offset, waitMs: QUIET_WAIT_MS }, options);
      try {
        for (;;) {
          const page = await throughPauses(client, watch.id, options, read);
          offset = page.next;
          if (page.dropped) yield { type: 'dropped' };
          yield* page.events;
        }
      } catch (error) {
        signal?.throwIfAborted();
        if (!ended.signal.aborted) throw error;
      } finally {
        if (!signal?.aborted) await stop();
      }
    },
    [Symbol.asyncDispose]: stop,
  };
}
