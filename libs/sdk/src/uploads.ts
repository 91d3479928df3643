import { createReadStream } from 'node:fs';
import {
  describeBytes,
  hasCode,
  MAX_CHUNK_BYTES,
  MAX_DIGESTS_ASKED,
  OffshootError,
} from '@offshoot/contracts';
import type { Client, UploadOptions, UploadSource } from './types';

const FILES_AT_ONCE = 3;
/** A round finds something missing only if it expired, or was lost, during the round before. */
const MAX_ROUNDS = 3;

/** Sends one file. Each try reads it anew with `read`. */
export type SendUpload = (
  source: UploadSource,
  read: () => AsyncIterable<Uint8Array>,
  options: UploadOptions,
) => Promise<unknown>;

/** Describes bytes, or the file at a path, for `uploadMissing`. */
export async function uploadSourceOf(content: Uint8Array | string): Promise<UploadSource> {
  const open = (): AsyncIterable<Uint8Array> | Uint8Array[] =>
    typeof content === 'string' ? createReadStream(content) : [content];
  return { ...(await describeBytes(open())), open };
}

export async function uploadMissing(
  client: Pick<Client, 'call'>,
  send: SendUpload,
  sources: UploadSource[],
  options: UploadOptions = {},
): Promise<void> {
  const byDigest = new Map(sources.map((source) => [source.digest, source]));
  for (let round = 0; ; round++) {
    const missing: UploadSource[] = [];
    for (const rest = [...byDigest.keys()]; rest.length > 0;) {
      const digests = rest.splice(0, MAX_DIGESTS_ASKED);
      const answer = await client.call('upload.missing', { digests }, options);
      missing.push(...answer.missing.flatMap((digest) => byDigest.get(digest) ?? []));
    }
    if (missing.length === 0) return;
    if (round === MAX_ROUNDS) {
      throw new OffshootError(
        'unavailable',
        'uploads keep vanishing as soon as they have been sent',
      );
    }
    for (const source of missing) options.onProgress?.(source, 0);
    await sendAll(send, missing, options);
  }
}

/** The first failure stops the others. */
async function sendAll(send: SendUpload, sources: UploadSource[], options: UploadOptions) {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, ...(options.signal ? [options.signal] : [])]);
  const queue = sources.values();
  const worker = async () => {
    for (const source of queue) {
      await send(source, () => measured(source, options), { ...options, signal });
    }
  };
  await Promise.all(
    Array.from({ length: FILES_AT_ONCE }, () => worker().catch((error) => stop.abort(error))),
  );
  stop.signal.throwIfAborted();
}

/** A source that is shorter than it said would leave the server waiting for the rest. */
async function* measured(source: UploadSource, { onProgress }: UploadOptions) {
  let sentBytes = 0;
  for await (const bytes of source.open()) {
    if ((sentBytes += bytes.length) > source.sizeBytes) break;
    yield bytes;
    onProgress?.(source, sentBytes);
  }
  if (sentBytes === source.sizeBytes) return;
  const how = sentBytes > source.sizeBytes ? 'longer' : 'shorter';
  throw new OffshootError(
    'invalid_request',
    `${source.digest} is ${how} than its ${source.sizeBytes} bytes`,
  );
}

/** Sends a file as messages. It starts over if a restart has lost the earlier pieces. */
export const inPieces =
  (client: Pick<Client, 'call'>): SendUpload =>
  async ({ digest, sizeBytes }, read, options) => {
    for (let round = 1; ; round++) {
      try {
        let [offset, receivedBytes] = [0, 0];
        for await (const piece of piecesOf(read())) {
          // What an earlier try or another sender has delivered is read past.
          if (offset === 0 || offset + piece.length > receivedBytes) {
            const request = { digest, sizeBytes, offset, data: piece.toString('base64') };
            const once = { ...options, idempotencyKey: null };
            const upload = await client.call('upload.write', request, once);
            receivedBytes = upload.receivedBytes;
          }
          offset += piece.length;
        }
        return;
      } catch (error) {
        if (!hasCode(error, 'wrong_state') || round === MAX_ROUNDS) throw error;
      }
    }
  };

/** Full pieces, and then the rest. An empty source gives one empty piece. */
async function* piecesOf(source: AsyncIterable<Uint8Array>): AsyncGenerator<Buffer> {
  let held: Uint8Array[] = [];
  let heldBytes = 0;
  for await (const bytes of source) {
    held.push(bytes);
    if ((heldBytes += bytes.length) <= MAX_CHUNK_BYTES) continue;
    let rest = Buffer.concat(held);
    for (; rest.length > MAX_CHUNK_BYTES; rest = rest.subarray(MAX_CHUNK_BYTES)) {
      yield rest.subarray(0, MAX_CHUNK_BYTES);
    }
    [held, heldBytes] = [[rest], rest.length];
  }
  yield Buffer.concat(held);
}
