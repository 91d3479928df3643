import { quoteName, type TarEntry } from '@offshoot/tar-reader';
import { attributesOf, badEntry } from './attributes';
import type { Inodes } from './inodes';
import { LIMITS, type Budget } from './limits';
import { checkName, Paths, splitPath } from './paths';
import { folder, markFresh, type Folder, type Leaf, type Tree } from './tree';

const WHITEOUT = '.wh.';
const OPAQUE = '.wh..wh..opq';
/** AUFS's own files. A layer's hard links may point into its folder `.wh..wh.plnk`. */
const AUFS = '.wh..wh.';
/** About what an attribute takes of the heap, besides its name and value. */
const XATTR_BYTES = 200;

/** Applies a layer's entries in order, by the OCI image specification's rules. */
export class Changeset {
  private readonly paths: Paths;

  constructor(
    private readonly tree: Tree,
    private readonly inodes: Inodes,
    private readonly budget: Budget,
  ) {
    this.paths = new Paths(tree, budget);
  }

  async apply(entry: TarEntry): Promise<void> {
    this.budget.spend('entries', 1 + entry.xattrs.size);
    const names = splitPath(entry.name);
    const name = names.pop();
    if (name === undefined) {
      // As under containerd, the root keeps its own mode: `tar -C` often records a private one.
      if (entry.type === 'directory') return;
      throw badEntry(entry, 'would replace the root folder');
    }
    const parent = await this.paths.make(names, entry.name);
    // The name alone makes a whiteout, whatever its type. Under what is no folder, it hides nothing.
    if (name.startsWith(WHITEOUT)) return parent ? this.whiteOut(parent, name, entry) : undefined;
    if (!parent) throw badEntry(entry, 'is under something that is not a folder');
    checkName(name, entry.name);
    if (entry.type === 'directory') await this.addFolder(parent, name, entry);
    else if (entry.type === 'hardlink') await this.addLink(parent, name, entry);
    else await this.addLeaf(parent, name, entry.type, entry);
  }

  async end(): Promise<void> {
    const { root } = this.tree;
    for (const name of (await this.tree.children(root)).keys()) {
      if (name.startsWith(AUFS)) await this.tree.remove(root, name);
    }
  }

  private async whiteOut(parent: Folder, name: string, entry: TarEntry): Promise<void> {
    if (name === OPAQUE) return this.tree.hideContent(parent);
    const hidden = name.slice(WHITEOUT.length);
    if (['', '.', '..'].includes(hidden)) throw badEntry(entry, 'is a whiteout of no valid name');
    await this.tree.hide(parent, hidden);
  }

  private async addFolder(parent: Folder, name: string, entry: TarEntry): Promise<void> {
    let node = (await this.tree.children(parent)).get(name);
    if (node?.kind !== 'directory') {
      await this.tree.remove(parent, name);
      node = folder(null);
      await this.tree.add(parent, name, node);
    }
    markFresh(parent, name);
    node.attributes = attributesOf(entry);
    for (const [key, value] of node.attributes.xattrs) {
      this.budget.spend('heldBytes', XATTR_BYTES + key.length + value.length);
    }
  }

  private async addLeaf(
    parent: Folder,
    name: string,
    kind: Leaf['kind'],
    entry: TarEntry,
  ): Promise<void> {
    const target = kind === 'symlink' ? entry.linkName.toString('latin1') : '';
    if (kind === 'symlink' && (target === '' || target.length > LIMITS.pathBytes)) {
      throw badEntry(entry, `is a link whose target is empty or over ${LIMITS.pathBytes} bytes`);
    }
    const attributes = attributesOf(entry);
    this.budget.spend('heldBytes', target.length);
    await this.tree.remove(parent, name);
    const inode = await this.inodes.create(kind, entry, attributes);
    const details = { links: 1, mayHaveXattrBlock: attributes.xattrs.size > 0, target };
    await this.tree.add(parent, name, { kind, inode, details });
  }

  private async addLink(parent: Folder, name: string, entry: TarEntry): Promise<void> {
    const names = splitPath(entry.linkName);
    const last = names.pop() ?? '';
    // A builder that shares equal files may store an empty one as a link to a whiteout.
    if (last.startsWith(WHITEOUT)) return this.addLeaf(parent, name, 'file', entry);
    const home = await this.paths.find(names, entry.linkName);
    const node = home && (await this.tree.children(home)).get(last);
    if (!node || node.kind === 'directory') {
      throw badEntry(entry, `is a hard link to ${quoteName(entry.linkName)}, which is not a file`);
    }
    // Counted first, since the name that it replaces may be the file's only other one.
    const details = await this.tree.details(node);
    details.links++;
    this.tree.relinked.add(node);
    await this.tree.remove(parent, name);
    if (details.links > LIMITS.links) {
      throw badEntry(entry, `is one of more than ${LIMITS.links} hard links to a file`);
    }
    await this.tree.add(parent, name, node);
  }
}
