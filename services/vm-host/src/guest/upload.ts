import { posix } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { OffshootError, randomId } from '@offshoot/contracts';
import {
  GuestError,
  MAX_CHUNK_BYTES,
  writeFileStream,
  type Entry,
  type GuestClient,
} from '@offshoot/guest-client';
import { entryAt } from './entry-at';

const MAX_LINKS = 16;

interface Target {
  path: string;
  user?: string;
  mode?: number;
}

/** Where a write to `path` would land, and the file that is there now. */
async function resolve(guest: GuestClient, { path, user }: Target) {
  for (let links = 0; links < MAX_LINKS; links++) {
    const entry = await entryAt(guest, { path, user, follow: false });
    if (!entry) return { path };
    if (entry.type === 'file') return { path, replaced: entry };
    const target = entry.symlinkTarget;
    if (target === null) throw new OffshootError('invalid_request', `${entry.path} is not a file`);
    path = target.startsWith('/') ? target : `${posix.dirname(entry.path)}/${target}`;
  }
  throw new OffshootError('invalid_request', `${path} is behind too many links`);
}

/** Streams to a file beside the target, which takes its place, owner and mode when it is whole. */
async function replace(guest: GuestClient, target: Target, body: AsyncIterable<Buffer>) {
  const { user } = target;
  const { path, replaced } = await resolve(guest, target);
  const partialName = `.upload-${randomId()}`;
  const partial = { path: `${posix.dirname(path)}/${partialName}`, user };
  const mode = target.mode ?? replaced?.mode;
  const file = writeFileStream(guest, { ...partial, mode });
  const closed = new Promise((resolve) => file.once('close', resolve));
  try {
    await pipeline(body, file);
    if (replaced) {
      await guest.call('file.change', { ...partial, uid: replaced.uid, gid: replaced.gid, mode });
    }
    return (await guest.call('file.move', { from: partial.path, to: path, user })).entry;
  } catch (error) {
    // A write that landed after the removal would make the file again.
    file.destroy();
    await closed;
    // The first failure is the one to report, and may well be why this fails too.
    await guest.call('file.remove', { ...partial, recursive: false }).catch(() => undefined);
    // The caller knows only the name that they asked for.
    if (error instanceof GuestError) {
      error.message = error.message.replaceAll(partialName, () => posix.basename(path));
    }
    throw error;
  }
}

/** Writes a body of any size to a guest file. An upload that breaks off changes nothing. */
export async function upload(
  guest: GuestClient,
  target: Target,
  body: AsyncIterable<Buffer>,
): Promise<Entry> {
  const chunks = body[Symbol.asyncIterator]();
  const first: Buffer[] = [];
  for (let bytes = 0; bytes <= MAX_CHUNK_BYTES;) {
    const next = await chunks.next();
    if (next.done) {
      // One write is refused whole on a full disk, and works where a rename does not, such as in /proc.
      const payload = Buffer.concat(first);
      return (await guest.call('file.write', { ...target, truncate: true }, { payload })).entry;
    }
    first.push(next.value);
    bytes += next.value.length;
  }
  async function* whole() {
    yield* first;
    for (let next = await chunks.next(); !next.done; next = await chunks.next()) yield next.value;
  }
  return replace(guest, target, whole());
}
