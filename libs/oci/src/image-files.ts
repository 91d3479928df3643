import { randomUUID } from 'node:crypto';
import { constants } from 'node:fs';
import { open, stat, unlink, type FileHandle } from 'node:fs/promises';
import { join, posix } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import { readTar } from '@offshoot/tar-reader';
import { limited, type Bytes } from './content';
import { compressionOf, decompress, MAGIC_BYTES } from './decompress';
import { whileRoom } from './room';

const READ_BYTES = 1024 * 1024;
const MAX_MEMBERS = 100_000;
const MAX_MEMBER_NAME_BYTES = 1024;
const MAX_LINK_HOPS = 8;

export interface ImageFile {
  sizeBytes: number;
  read(): Bytes;
}

/** The files of a folder or of an archive, by their relative paths. */
export interface ImageFiles {
  find(path: string): Promise<ImageFile | undefined>;
  close(): Promise<void>;
}

/** A file with no name, so that even a crash leaves nothing behind. */
export async function openScratchFile(dir: string): Promise<FileHandle> {
  const path = join(dir, `offshoot-${randomUUID()}`);
  const file = await open(path, 'wx+', 0o600);
  await unlink(path);
  return file;
}

/** Bytes `start` to `end` of an open file, or fewer if it is shorter. */
export async function* readSpan(
  file: FileHandle,
  start: number,
  end: number,
): AsyncGenerator<Buffer> {
  for (let position = start; position < end;) {
    const buffer = Buffer.allocUnsafe(Math.min(READ_BYTES, end - position));
    const { bytesRead } = await file.read({ buffer, position });
    if (bytesRead === 0) return;
    position += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}

export async function* readWholeFile(path: string): AsyncGenerator<Buffer> {
  const file = await open(path, constants.O_RDONLY);
  try {
    yield* readSpan(file, 0, (await file.stat()).size);
  } finally {
    await file.close();
  }
}

export function folderFiles(dir: string): ImageFiles {
  return {
    async find(name) {
      const path = join(dir, posix.resolve('/', name));
      const found = await stat(path).catch((error: NodeJS.ErrnoException) => {
        if (error.code === 'ENOENT' || error.code === 'ENOTDIR') return undefined;
        throw new OffshootError('invalid_request', `${path} cannot be read (${error.code})`);
      });
      return found?.isFile()
        ? { sizeBytes: found.size, read: () => readWholeFile(path) }
        : undefined;
    },
    close: () => Promise.resolve(),
  };
}

export interface ArchiveOptions {
  /** Where a compressed archive is unpacked, so that its members can be read in any order. */
  scratchDir: string;
  maxUnpackedBytes: number;
  signal?: AbortSignal;
}

type Member = { start: number; end: number } | { link: string };

/** Links are followed inside the archive only. `name` is for messages. */
export async function archiveFiles(
  path: string,
  name: string,
  options: ArchiveOptions,
): Promise<ImageFiles> {
  const source = await open(path);
  let unpacked: FileHandle | undefined;
  const close = async () => void (await Promise.all([source.close(), unpacked?.close()]));
  try {
    const { buffer: head } = await source.read({ buffer: Buffer.alloc(MAGIC_BYTES), position: 0 });
    const { size } = await source.stat();
    if (compressionOf(head)) unpacked = await openScratchFile(options.scratchDir);
    async function* plain() {
      const tooLarge = `${name} unpacks to more than ${options.maxUnpackedBytes / 2 ** 20} MiB; set a larger disk size, or leave it uncompressed`;
      const bytes = decompress(readSpan(source, 0, size), name);
      for await (const chunk of unpacked
        ? whileRoom(options.scratchDir, limited(bytes, options.maxUnpackedBytes, tooLarge))
        : bytes) {
        options.signal?.throwIfAborted();
        await unpacked?.writeFile(chunk);
        yield chunk;
      }
    }
    const members = await indexArchive(plain(), name);
    const file = unpacked ?? source;
    return {
      find(wanted) {
        let member = members.get(posix.resolve('/', wanted));
        for (let hops = 0; member && 'link' in member && hops < MAX_LINK_HOPS; hops++) {
          member = members.get(member.link);
        }
        if (!member || 'link' in member) return Promise.resolve(undefined);
        const { start, end } = member;
        return Promise.resolve({ sizeBytes: end - start, read: () => readSpan(file, start, end) });
      },
      close,
    };
  } catch (error) {
    await close();
    throw error;
  }
}

async function indexArchive(bytes: Bytes, name: string): Promise<Map<string, Member>> {
  const members = new Map<string, Member>();
  let count = 0;
  for await (const entry of readTar(bytes, { endMarkerOptional: true })) {
    if (++count > MAX_MEMBERS) {
      throw new OffshootError('too_large', `${name} holds more than ${MAX_MEMBERS} files`);
    }
    // No image names so long a file, and keeping such names would cost memory.
    if (entry.name.length + entry.linkName.length > MAX_MEMBER_NAME_BYTES) continue;
    const path = posix.resolve('/', entry.name.toString());
    if (entry.type === 'file') {
      if (entry.sparse) {
        throw new OffshootError(
          'invalid_image',
          `${name} holds sparse files; pack it without --sparse`,
        );
      }
      members.set(path, { start: entry.dataOffset, end: entry.dataOffset + entry.storedBytes });
    } else if (entry.type === 'symlink' || entry.type === 'hardlink') {
      const from = entry.type === 'symlink' ? posix.dirname(path) : '/';
      members.set(path, { link: posix.resolve(from, entry.linkName.toString()) });
    }
  }
  return members;
}
