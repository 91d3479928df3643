import { posix } from 'node:path';
import { OffshootError } from '@offshoot/contracts';
import { hasWildcard, nameBytes, nameMatcher, nameText, quoted } from '@offshoot/dockerfile';
import type { Allowance } from './allowance';
import { FileTree, type FileNode } from './file-tree';
import type { BuildGuest } from './guest';
import type { Spool } from './spool';

/** Something that a COPY names. Of a folder, only what it holds is copied. */
export interface Item {
  /** Its last name, as `nameBytes`. */
  name: string;
  node: FileNode;
}

/** Where a COPY takes files from. Paths are absolute `nameBytes`, and links in them are followed. */
export interface Shelf {
  /** For messages. */
  label: string;
  /** Empty if the path is no folder. */
  list(path: string): Promise<string[]>;
  take(path: string): Promise<FileNode | null>;
}

export const contextShelf = (tree: FileTree): Shelf => ({
  label: 'the context, or .dockerignore leaves it out',
  list: (path) => Promise.resolve([...(tree.resolve(path)?.children?.keys() ?? [])]),
  take: (path) => Promise.resolve(tree.resolve(path)),
});

/** The files of a stage or an image, packed by a guest that has them. */
export function guestShelf(
  guest: BuildGuest,
  { spool, allowance, maxBytes }: { spool: Spool; allowance: Allowance; maxBytes: number },
): Shelf {
  return {
    label: 'what it copies from',
    async list(path) {
      const names = [];
      if ((await guest.stat(nameText(path))) !== 'directory') return [];
      for await (const name of guest.list(nameText(path))) {
        await allowance.take(name.length);
        names.push(nameBytes(name));
      }
      return names;
    },
    async take(path) {
      const type = await guest.stat(nameText(path));
      if (type === 'missing') return null;
      const tar = await spool.keep(guest.pack(nameText(path)));
      const { root } = await FileTree.read(tar, { allowance, maxBytes, keepsOwners: true });
      return type === 'directory' ? root : (root.children?.get('file') ?? null);
    },
  };
}

async function expand(shelf: Shelf, glob: string, allowance: Allowance): Promise<string[]> {
  const parts = glob.split('/').slice(1);
  const firstWild = parts.findIndex(hasWildcard);
  let paths = [nameBytes(`/${parts.slice(0, firstWild).join('/')}`)];
  for (const matches of parts.slice(firstWild).map(nameMatcher)) {
    const below = [];
    for (const path of paths) {
      for (const name of (await shelf.list(path)).sort()) {
        await allowance.pace();
        if (!matches(nameText(name))) continue;
        await allowance.take(path.length + name.length);
        below.push(posix.join(path, name));
      }
    }
    paths = below;
  }
  return paths;
}

/** What one source stands for. As for Docker, a glob may match nothing, and a plain path may not. */
export async function select(shelf: Shelf, source: string, allowance: Allowance): Promise<Item[]> {
  const paths = hasWildcard(source) ? await expand(shelf, source, allowance) : [nameBytes(source)];
  const items = [];
  for (const path of paths) {
    await allowance.pace();
    const node = await shelf.take(path);
    if (!node) {
      throw new OffshootError('build_failed', `${quoted(nameText(path))} is not in ${shelf.label}`);
    }
    items.push({ name: posix.basename(path), node });
  }
  return items;
}
