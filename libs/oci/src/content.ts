import { createHash } from 'node:crypto';
import { OffshootError } from '@offshoot/contracts';

export type Bytes = AsyncIterable<Uint8Array>;

export const digestOf = (bytes: Uint8Array | string): string =>
  `sha256:${createHash('sha256').update(bytes).digest('hex')}`;

export function wrongSize(what: string, actual: number, expected: number): OffshootError {
  const problem = actual < expected ? 'is truncated' : 'is too long';
  return new OffshootError(
    'invalid_image',
    `${what} ${problem}: it has ${actual} bytes, and should have ${expected}`,
  );
}

/** Passes bytes on, and throws `invalid_image` in place of their end if they are not as expected. */
export async function* verified(
  bytes: Bytes,
  expected: { digest: string; size?: number },
  what: string,
): AsyncGenerator<Uint8Array> {
  const hash = createHash('sha256');
  let size = 0;
  for await (const chunk of bytes) {
    size += chunk.length;
    if (size > (expected.size ?? Infinity)) break;
    hash.update(chunk);
    yield chunk;
  }
  if (size !== (expected.size ?? size)) throw wrongSize(what, size, expected.size ?? size);
  const actual = `sha256:${hash.digest('hex')}`;
  if (actual !== expected.digest) {
    throw new OffshootError(
      'invalid_image',
      `${what} has the digest ${actual}, and should have ${expected.digest}`,
    );
  }
}

/** Passes bytes on until there are more than `maxBytes`, and then throws `too_large`. */
export async function* limited(
  bytes: Bytes,
  maxBytes: number,
  message: string,
): AsyncGenerator<Uint8Array> {
  let size = 0;
  for await (const chunk of bytes) {
    size += chunk.length;
    if (size > maxBytes) throw new OffshootError('too_large', message);
    yield chunk;
  }
}

/** All of a small document. */
export async function collect(bytes: Bytes, maxBytes: number, what: string): Promise<Buffer> {
  const chunks: Uint8Array[] = [];
  for await (const chunk of limited(bytes, maxBytes, `${what} is larger than ${maxBytes} bytes`)) {
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/** The first `length` bytes or more (fewer only if that is all), and all the bytes again. */
export async function peek(
  bytes: Bytes,
  length: number,
): Promise<{ head: Buffer; all: AsyncIterableIterator<Uint8Array, void> }> {
  const source = bytes[Symbol.asyncIterator]();
  let head = Buffer.alloc(0);
  while (head.length < length) {
    const next = await source.next();
    if (next.done) break;
    head = Buffer.concat([head, next.value]);
  }
  let replayed = head.length === 0;
  // Not a generator, whose `return` would leave the source open if it had never been started.
  const all: AsyncIterableIterator<Uint8Array, void> = {
    [Symbol.asyncIterator]: () => all,
    next() {
      if (replayed) return source.next();
      replayed = true;
      return Promise.resolve({ done: false, value: head });
    },
    return: async () => (await source.return?.()) ?? { done: true, value: undefined },
  };
  return { head, all };
}
