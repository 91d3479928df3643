import { spawn } from 'node:child_process';
import type { Readable, Writable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { OffshootError } from '@offshoot/contracts';
import { peek, type Bytes } from './content';
import { printable } from './json';

const ZSTD_WINDOW_MIB = 256;
const GUNZIP_CHUNK_BYTES = 256 * 1024;
const MAX_COMPLAINT_LENGTH = 4096;
/** Enough bytes to tell the formats apart. */
export const MAGIC_BYTES = 10;

const MAGICS = {
  gzip: /^1f8b08/,
  // The second form is a skippable frame.
  zstd: /^(28b52ffd|5.2a4d18)/,
  xz: /^fd377a585a00/,
  bzip2: /^425a683.314159265359/,
};
export type Compression = keyof typeof MAGICS;

/** Media types are often wrong about this, so only the bytes count. */
export function compressionOf(head: Buffer): Compression | undefined {
  const hex = head.toString('hex', 0, MAGIC_BYTES);
  return (Object.keys(MAGICS) as Compression[]).find((name) => MAGICS[name].test(hex));
}

interface Decoder {
  input: Writable;
  output: Readable;
  /** Settles after the output's end, and rejects if the input was not valid. */
  finished(): Promise<void>;
  stop(): void;
}

function gunzip(): Decoder {
  const stream = createGunzip({ chunkSize: GUNZIP_CHUNK_BYTES });
  return {
    input: stream,
    output: stream,
    finished: () => Promise.resolve(),
    stop: () => stream.destroy(),
  };
}

function unzstd(): Decoder {
  const child = spawn(
    'zstd',
    ['--decompress', '--stdout', '--quiet', `--memory=${ZSTD_WINDOW_MIB}MB`],
    {
      env: { PATH: process.env.PATH },
    },
  );
  let complaint = '';
  child.stderr.on('data', (text: Buffer) => {
    complaint = (complaint + text.toString()).slice(0, MAX_COMPLAINT_LENGTH);
  });
  const failure = new Promise<Error | null>((resolve) => {
    child.on('error', (cause) =>
      resolve(
        new OffshootError('unsupported', 'the `zstd` program is needed, and could not be started', {
          cause,
        }),
      ),
    );
    child.on('close', (code, signal) => {
      if (signal) return resolve(new OffshootError('unavailable', `zstd was ended by ${signal}`));
      const why = /window size/i.test(complaint)
        ? `it needs a window of more than ${ZSTD_WINDOW_MIB} MiB`
        : (complaint.split('\n')[0]?.split(' : ').at(-1) ?? '').replace(/^zstd: \S+ /, '');
      resolve(code === 0 ? null : new Error(why));
    });
  });
  return {
    input: child.stdin,
    output: child.stdout,
    finished: () => failure.then((error) => (error ? Promise.reject(error) : undefined)),
    stop() {
      child.kill('SIGKILL');
      child.stdin.destroy();
    },
  };
}

/** Resolves once the chunk is taken, or never will be. */
function write(input: Writable, chunk: Uint8Array): Promise<void> | undefined {
  if (input.destroyed || input.write(chunk)) return undefined;
  return new Promise((resolve) => {
    const done = () => {
      input.off('drain', done).off('close', done);
      resolve();
    };
    input.on('drain', done).on('close', done);
  });
}

/**
 * Unpacks gzip or zstd, and passes anything else on. `bytes` is read to its end even if it cannot
 * be unpacked, and an error of its own comes first: a wrong digest explains a bad stream.
 */
export async function* decompress(bytes: Bytes, what: string): AsyncGenerator<Uint8Array> {
  const { head, all } = await peek(bytes, MAGIC_BYTES);
  const compression = compressionOf(head);
  if (!compression) return yield* all;
  if (compression !== 'gzip' && compression !== 'zstd') {
    await all.return?.();
    throw new OffshootError(
      'invalid_image',
      `${what} is compressed with ${compression}; use gzip, zstd or none`,
    );
  }
  const decoder = compression === 'gzip' ? gunzip() : unzstd();
  // A decoder that refuses its input says why on its output's side.
  decoder.input.on('error', () => undefined);
  let abandoned = false;
  const fed = (async () => {
    for await (const chunk of all) {
      await write(decoder.input, chunk);
      if (abandoned) return;
    }
    decoder.input.end();
  })();
  fed.catch(() => decoder.stop());
  try {
    for await (const chunk of decoder.output) yield chunk as Buffer;
    await decoder.finished();
    decoder.stop();
    await fed;
  } catch (error) {
    decoder.stop();
    await fed;
    if (error instanceof OffshootError) throw error;
    throw new OffshootError(
      'invalid_image',
      `${what} is not valid ${compression}: ${printable((error as Error).message)}`,
    );
  } finally {
    abandoned = true;
    decoder.stop();
  }
}
