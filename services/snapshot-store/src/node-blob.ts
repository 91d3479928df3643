import { OffshootError, type BlobRef, type ErrorBody } from '@offshoot/contracts';
import type { Options } from './parts';

/** A node that sends nothing for this long is given up. */
const SILENCE_MS = 20_000;
const MAX_ERROR_BYTES = 16 * 1024;

/** Reads ranges of a blob that a node serves. */
export function nodeBlob(url: string, blob: BlobRef, { clusterToken, timeoutScale }: Options) {
  const address = `${url.replace(/\/$/, '')}/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`;

  return async function* read(offset: number, length: number, signal?: AbortSignal) {
    const ended = new AbortController();
    /** Only the node's silence counts, and not the time that the store takes over a piece. */
    const promptly = <T>(step: Promise<T>) => {
      const timer = setTimeout(() => ended.abort(), SILENCE_MS * timeoutScale);
      return step.finally(() => clearTimeout(timer));
    };
    const abort = () => ended.abort();
    signal?.throwIfAborted();
    signal?.addEventListener('abort', abort);
    try {
      const range = `${offset}-${offset + length - 1}`;
      const response = await promptly(
        fetch(address, {
          headers: { authorization: `Bearer ${clusterToken}`, range: `bytes=${range}` },
          redirect: 'error',
          signal: ended.signal,
        }),
      );
      if (!response.ok || !response.body) throw await promptly(refusal(response));
      const { headers } = response;
      const sent =
        headers.get('content-range') ?? `bytes 0-${blob.sizeBytes - 1}/${blob.sizeBytes}`;
      const sentBytes = Number(headers.get('content-length') ?? length);
      if (sent !== `bytes ${range}/${blob.sizeBytes}` || sentBytes !== length) {
        throw new OffshootError('corrupt', `the node sent the wrong range of ${blob.digest}`);
      }
      const reader = (response.body as ReadableStream<Uint8Array>).getReader();
      let leftBytes = length;
      for (let next; !(next = await promptly(reader.read())).done;) {
        if ((leftBytes -= next.value.length) < 0) break;
        yield next.value;
      }
      if (leftBytes !== 0) throw new Error(`the body's length was off by ${leftBytes} bytes`);
    } catch (cause) {
      signal?.throwIfAborted();
      if (cause instanceof OffshootError) throw cause;
      throw new OffshootError('unavailable', `the node did not send ${blob.digest}`, { cause });
    } finally {
      signal?.removeEventListener('abort', abort);
      abort();
    }
  };
}

/** An answer that is not a node's, from a proxy or from whoever has the port now, is an outage. */
async function refusal({ body, status }: Response): Promise<Error> {
  let text = '';
  for await (const piece of (body ?? []) as AsyncIterable<Uint8Array>) {
    if ((text += Buffer.from(piece).toString()).length > MAX_ERROR_BYTES) break;
  }
  try {
    return OffshootError.fromBody((JSON.parse(text) as { error: ErrorBody }).error);
  } catch (cause) {
    return new OffshootError('unavailable', `the node's answer was HTTP ${status}`, { cause });
  }
}
