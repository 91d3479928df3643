import { hash } from 'node:crypto';
import { posix } from 'node:path';
import { Readable } from 'node:stream';
import { hasCode, OffshootError } from '@offshoot/contracts';
import { isOctalMode, nameBytes, nameText, quoted, type CopyAction } from '@offshoot/dockerfile';
import type { Fence } from '../fence';
import type { Allowance } from './allowance';
import { decompressed } from './archives';
import { download } from './download';
import type { FileNode } from './file-tree';
import type { BuildGuest } from './guest';
import { Parcel } from './parcel';
import { select, type Shelf } from './select';
import type { Spool } from './spool';

export interface CopyTools {
  spool: Spool;
  allowance: Allowance;
  signal: AbortSignal;
  fence?: Fence;
}

const failure = (message: string) => new OffshootError('build_failed', message);

function textFile(text: string): FileNode {
  const bytes = Buffer.from(text);
  const mtimeSeconds = Math.floor(Date.now() / 1000);
  const sha256 = hash('sha256', bytes);
  return {
    header: { type: 'file', mode: 0o644, sizeBytes: bytes.length, mtimeSeconds },
    content: { sha256, read: () => Readable.from([bytes]) },
  };
}

/** Collects what a COPY or ADD names. */
export async function gather(
  action: CopyAction,
  shelf: Shelf | null,
  { allowance, ...tools }: CopyTools,
): Promise<Parcel> {
  const parcel = new Parcel(action, allowance);
  for (const source of action.sources) {
    if (source.kind !== 'path') {
      const node = source.kind === 'text' ? textFile(source.text) : await download(source, tools);
      await parcel.add({ name: nameBytes(source.name), node }, false);
      continue;
    }
    if (!shelf) throw new Error('a path was named, and there is nothing to look for it in');
    for (const item of await select(shelf, source.path, allowance)) {
      await parcel.add(item, action.unpacks);
    }
  }
  return parcel;
}

/**
 * `--link` lays its files over the stage's without looking at them, so it would replace a link that
 * an ordinary copy follows. Anywhere else the two agree.
 */
async function refuseLinksInTheWay(guest: BuildGuest, folder: string, parcel: Parcel) {
  const names = folder.split('/').filter((name) => name !== '');
  const above = names.map((_, index) => `/${names.slice(0, index + 1).join('/')}`);
  const below = parcel.parts
    .flatMap((part) => ('files' in part ? [...part.files] : []))
    .flatMap(([name, { children }]) => (children ? [posix.join(folder, nameText(name))] : []));
  const folders = new Set(['/']);
  for (const path of [...above, ...below]) {
    const type = folders.has(posix.dirname(path)) && (await guest.stat(path, false));
    if (type === 'directory') folders.add(path);
    if (type === 'symlink') {
      throw failure(`--link would replace the symbolic link ${quoted(path)}; leave --link out`);
    }
  }
}

/** Puts a parcel at its destination. */
export async function deliver(
  guest: BuildGuest,
  action: CopyAction,
  parcel: Parcel,
  spool: Spool,
): Promise<void> {
  const { destination, owner, mode } = action;
  const isFolder =
    action.intoFolder || parcel.spreads[0] || (await guest.stat(destination)) === 'directory';
  if (!isFolder && parcel.spreads.length > 1) {
    throw failure('with several sources, the destination must be a folder: end it with "/"');
  }
  const path = isFolder ? destination : posix.dirname(destination);
  if (action.link) await refuseLinksInTheWay(guest, path, parcel);

  const name = nameBytes(posix.basename(destination));
  for (const part of parcel.parts) {
    if ('files' in part) {
      const renamed = () => new Map([...part.files.values()].map((node) => [name, node]));
      await guest.unpack({ path, owner }, parcel.tar(isFolder ? part.files : renamed()));
      continue;
    }
    if (mode && !isOctalMode(mode)) throw failure('--chmod must be octal for an archive');
    const tar = spool.counted(decompressed(part.archive.read(), part.label));
    await guest.unpack({ path, owner, mode }, tar).catch((error: unknown) => {
      throw hasCode(error, 'invalid_image') ? failure(error.message) : error;
    });
  }
}
