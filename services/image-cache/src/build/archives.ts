import { spawn } from 'node:child_process';
import { pipeline } from 'node:stream/promises';
import { hasCode, OffshootError } from '@offshoot/contracts';
import { compressionOf, decompress, MAGIC_BYTES, peek } from '@offshoot/oci';
import { readTar } from '@offshoot/tar-reader';

type Bytes = AsyncIterable<Uint8Array>;

/** The formats that ADD takes and that no image's layer has. */
const PROGRAMS = { xz: ['-dc', '--memlimit=256MiB'], bzip2: ['-dc'] };

async function* through(program: keyof typeof PROGRAMS, bytes: Bytes, what: string): Bytes {
  const child = spawn(program, PROGRAMS[program], {
    env: { PATH: process.env.PATH },
    stdio: ['pipe', 'pipe', 'ignore'],
  });
  const ended = new Promise<OffshootError | null>((resolve) => {
    child.on('error', (cause) => {
      const message = `${what} needs the \`${program}\` program, which could not be started`;
      resolve(new OffshootError('unsupported', message, { cause }));
    });
    child.on('close', (code, signal) => {
      if (signal) resolve(new OffshootError('unavailable', `${program} was ended by ${signal}`));
      const message = `${what} is not valid ${program}, or needs over 256 MiB to decompress`;
      resolve(code === 0 ? null : new OffshootError('invalid_image', message));
    });
  });
  // Input that stops early, for whatever reason, makes the program fail.
  pipeline(bytes, child.stdin).catch(() => undefined);
  try {
    yield* child.stdout as Bytes;
    const failure = await ended;
    if (failure) throw failure;
  } finally {
    child.kill('SIGKILL');
  }
}

/** Undoes gzip, zstd, xz or bzip2, and passes anything else on. Bad input is `invalid_image`. */
export async function* decompressed(bytes: Bytes, what: string): Bytes {
  const { head, all } = await peek(bytes, MAGIC_BYTES);
  const format = compressionOf(head);
  yield* format === 'xz' || format === 'bzip2' ? through(format, all, what) : decompress(all, what);
}

/** As for Docker, the content decides this and the name does not. */
export async function isArchive(bytes: Bytes, what: string): Promise<boolean> {
  const entries = readTar(decompressed(bytes, what));
  try {
    return !(await entries.next()).done;
  } catch (error) {
    if (hasCode(error, 'invalid_image', 'too_large')) return false;
    throw error;
  } finally {
    await entries.return();
  }
}
