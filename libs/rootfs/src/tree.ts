import type { Attributes } from './attributes';
import { FILE_TYPES } from './ext4/directory';
import { ROOT_INODE, type Filesystem } from './ext4/filesystem';
import { BLOCK_BYTES } from './ext4/scratch-disk';
import type { Inodes, Kind } from './inodes';
import type { Budget } from './limits';

/** Anything but a folder. Its names share it. */
export interface Leaf {
  kind: Exclude<Kind, 'directory'>;
  inode: number;
  /** Null until it is read from the lower layers. */
  details: { links: number; mayHaveXattrBlock: boolean; target: string } | null;
}

export interface Folder {
  kind: 'directory';
  /** A new folder gets its inode, and its blocks, when the layer ends. */
  inode: number | null;
  blockCount: number;
  xattrNames: string[];
  hasXattrBlock: boolean;
  /** By name, in bytes as latin1. Null until they are read from the lower layers. */
  children: Map<string, Node> | null;
  /** The children that this layer wrote, or wrote something under. Its whiteouts spare them. */
  fresh: Set<string> | null;
  /** Whether anything of the lower layers may still be in it, at any depth. */
  holdsLower: boolean;
  entriesChanged: boolean;
  /** From its entry in this layer, if it has one. */
  attributes: Attributes | null;
}

export type Node = Leaf | Folder;

/** About what a node takes of the heap, besides its name. */
const LEAF_BYTES = 200;
const FOLDER_BYTES = 800;

const KINDS = new Map(Object.entries(FILE_TYPES).map(([kind, code]) => [+code, kind as Kind]));

/** A folder of the lower layers, or with null a new one. */
export function folder(inode: number | null): Folder {
  const isNew = inode === null;
  return {
    kind: 'directory',
    inode,
    blockCount: 1,
    xattrNames: [],
    hasXattrBlock: false,
    children: isNew ? new Map() : null,
    fresh: null,
    holdsLower: !isNew,
    entriesChanged: isNew,
    attributes: null,
  };
}

/** The filesystem's names while a layer is applied. It reads only the folders that are visited. */
export class Tree {
  readonly root = folder(ROOT_INODE);
  private readonly lowerLeaves = new Map<number, Leaf>();
  /** Leaves whose count of links is not the one in their inode. */
  readonly relinked = new Set<Leaf>();

  constructor(
    private readonly fs: Filesystem,
    private readonly inodes: Inodes,
    private readonly budget: Budget,
  ) {}

  async children(parent: Folder): Promise<Map<string, Node>> {
    if (parent.children) return parent.children;
    const inode = await this.fs.inode(parent.inode ?? 0);
    parent.blockCount = inode.sizeBytes / BLOCK_BYTES;
    parent.xattrNames = inode.xattrNames;
    parent.hasXattrBlock = inode.hasXattrBlock;
    parent.children = new Map();
    for (const { name, inode: number, fileType } of await this.fs.entries(inode)) {
      this.hold(parent.children, name, this.lowerNode(number, fileType));
    }
    return parent.children;
  }

  async details(leaf: Leaf): Promise<NonNullable<Leaf['details']>> {
    if (leaf.details) return leaf.details;
    const inode = await this.fs.inode(leaf.inode);
    const target = leaf.kind === 'symlink' ? await this.fs.target(inode) : '';
    this.budget.spend('heldBytes', target.length);
    return (leaf.details = { links: inode.links, mayHaveXattrBlock: inode.hasXattrBlock, target });
  }

  /** The name must be free. */
  async add(parent: Folder, name: string, node: Node): Promise<void> {
    this.hold(await this.children(parent), name, node);
    parent.entriesChanged = true;
    markFresh(parent, name);
  }

  /** Removes a name, if it exists, with all that is under it. */
  async remove(parent: Folder, name: string): Promise<void> {
    const children = await this.children(parent);
    const node = children.get(name);
    if (!node) return;
    children.delete(name);
    parent.entriesChanged = true;
    if (node.kind === 'directory') {
      for (const child of (await this.children(node)).keys()) await this.remove(node, child);
      if (node.inode !== null) this.inodes.free(node.inode, node.hasXattrBlock);
    } else {
      const details = await this.details(node);
      this.relinked.add(node);
      if (--details.links === 0) {
        this.relinked.delete(node);
        this.inodes.free(node.inode, details.mayHaveXattrBlock);
      }
    }
    await this.inodes.keepPace();
  }

  /** Removes what the lower layers put at a name, and keeps what this layer did. */
  async hide(parent: Folder, name: string): Promise<void> {
    if (!parent.fresh?.has(name)) return this.remove(parent, name);
    const node = parent.children?.get(name);
    if (node?.kind === 'directory') await this.hideContent(node);
  }

  async hideContent(parent: Folder): Promise<void> {
    if (!parent.holdsLower) return;
    for (const name of (await this.children(parent)).keys()) await this.hide(parent, name);
    parent.holdsLower = false;
  }

  private hold(children: Map<string, Node>, name: string, node: Node): void {
    const bytes = node.kind === 'directory' ? FOLDER_BYTES : LEAF_BYTES;
    this.budget.spend('heldBytes', bytes + name.length);
    children.set(name, node);
  }

  private lowerNode(inode: number, fileType: number): Node {
    const kind = KINDS.get(fileType);
    if (!kind) throw new Error(`inode ${inode} of a lower layer has the type ${fileType}`);
    if (kind === 'directory') return folder(inode);
    const leaf = this.lowerLeaves.get(inode) ?? { kind, inode, details: null };
    this.lowerLeaves.set(inode, leaf);
    return leaf;
  }
}

export function markFresh(parent: Folder, name: string): void {
  (parent.fresh ??= new Set()).add(name);
}
