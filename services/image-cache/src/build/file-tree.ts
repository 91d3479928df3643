import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { OffshootError } from '@offshoot/contracts';
import { nameText, quoted, type IgnoreRules, type TarHeader } from '@offshoot/dockerfile';
import { readTar, type Extent, type TarEntry } from '@offshoot/tar-reader';
import type { Allowance } from './allowance';

const MAX_PATH_BYTES = 4095;
const MAX_NAME_BYTES = 255;
const MAX_LINKS_FOLLOWED = 40;
const READ_BYTES = 256 * 1024;
const ZEROS = Buffer.alloc(READ_BYTES);

/** A file's bytes, wherever they lie. */
export interface Content {
  sha256: string;
  read(): AsyncIterable<Buffer>;
}

/** A file, folder or link. All of its hard links are this one object. Names are `nameBytes`. */
export interface FileNode {
  header: Omit<TarHeader, 'name'>;
  content?: Content;
  children?: Map<string, FileNode>;
}

export const readFile = (path: string, start = 0, length = Infinity): AsyncIterable<Buffer> =>
  createReadStream(path, { start, end: start + length - 1, highWaterMark: READ_BYTES });

function* zeros(length: number): Generator<Buffer> {
  for (let left = length; left > 0; left -= READ_BYTES) yield ZEROS.subarray(0, left);
}

/** A file inside the archive at `path`, with its holes filled. */
async function* readStored(path: string, start: number, extents: Extent[], sizeBytes: number) {
  let [stored, position] = [start, 0];
  for (const { offset, length } of extents) {
    yield* zeros(offset - position);
    if (length > 0) yield* readFile(path, stored, length);
    stored += length;
    position = offset + length;
  }
  yield* zeros(sizeBytes - position);
}

async function contentOf(path: string, entry: TarEntry, allowance: Allowance): Promise<Content> {
  const { dataOffset, sizeBytes, sparse } = entry;
  const read = () =>
    readStored(path, dataOffset, sparse ?? [{ offset: 0, length: sizeBytes }], sizeBytes);
  const hash = createHash('sha256');
  for await (const piece of sparse ? read() : entry.content()) {
    hash.update('data' in piece ? piece.data : piece);
    await allowance.pace();
  }
  return { sha256: hash.digest('hex'), read };
}

const malformed = (name: string, problem: string) =>
  new OffshootError('invalid_image', `the tar archive has ${quoted(nameText(name))}, ${problem}`);

function namesIn(path: string): string[] {
  const names = path.split('/').filter((name) => name !== '' && name !== '.');
  if (names.includes('..')) throw malformed(path, 'whose name holds ".."');
  if (path.length > MAX_PATH_BYTES || names.some(({ length }) => length > MAX_NAME_BYTES)) {
    throw malformed(path, 'whose name is too long');
  }
  return names;
}

const newFolder = (): FileNode => ({
  header: { type: 'directory', mode: 0o755, mtimeSeconds: Math.floor(Date.now() / 1000) },
  children: new Map(),
});

export interface TreeOptions {
  allowance: Allowance;
  /** Of the files, with their holes. */
  maxBytes: number;
  /** Otherwise everything belongs to root. */
  keepsOwners: boolean;
}

/** The index of a hostile tar. Nothing is unpacked, and no name or link ever meets the host's files. */
export class FileTree {
  readonly root = newFolder();

  private constructor(private readonly options: TreeOptions) {}

  /** `path` is a plain tar, which must stay for as long as the tree is used. */
  static async read(path: string, options: TreeOptions): Promise<FileTree> {
    const tree = new FileTree(options);
    let bytes = 0;
    for await (const entry of readTar(readFile(path))) {
      if ((bytes += entry.sizeBytes) > options.maxBytes) {
        const limit = `${Math.floor(options.maxBytes / 2 ** 20)} MiB`;
        throw new OffshootError('too_large', `the tar archive's files hold over ${limit}`);
      }
      await tree.insert(entry.name.toString('latin1'), await tree.nodeOf(path, entry));
    }
    return tree;
  }

  /** What a path leads to, with links followed as if the tree were the whole filesystem. */
  resolve(path: string): FileNode | null {
    const pending = path.split('/').reverse();
    const trail: FileNode[] = [];
    let links = 0;
    for (let name = pending.pop(); name !== undefined; name = pending.pop()) {
      if (name === '..') trail.pop();
      if (name === '..' || name === '.' || name === '') continue;
      const node = (trail.at(-1) ?? this.root).children?.get(name);
      if (!node) return null;
      const { type, linkName = '' } = node.header;
      if (type !== 'symlink') {
        trail.push(node);
        continue;
      }
      if (++links > MAX_LINKS_FOLLOWED) return null;
      if (linkName.startsWith('/')) trail.length = 0;
      pending.push(...linkName.split('/').reverse());
    }
    return trail.at(-1) ?? this.root;
  }

  /** Removes what the rules ignore. An ignored folder stays if something in it does. */
  async prune(rules: IgnoreRules, folder = this.root, prefix = ''): Promise<void> {
    for (const [name, node] of folder.children ?? []) {
      await this.options.allowance.pace();
      const path = prefix + nameText(name);
      const ignored = rules.ignores(path);
      if (node.children && ignored && !rules.mayKeepBelow(path)) node.children.clear();
      else if (node.children) await this.prune(rules, node, `${path}/`);
      if (ignored && !node.children?.size) folder.children?.delete(name);
    }
  }

  private async nodeOf(path: string, entry: TarEntry): Promise<FileNode> {
    const { allowance, keepsOwners } = this.options;
    const { type, mode, sizeBytes } = entry;
    const linkName = entry.linkName.toString('latin1');
    const xattrs = [...entry.xattrs]
      .map(([name, value]): [string, string] => [name, value.toString('latin1')])
      .sort();
    const extras =
      xattrs.flat().join('').length + 64 * (xattrs.length + (entry.sparse?.length ?? 0));
    await allowance.take(entry.name.length + linkName.length + extras);
    if (linkName.length > MAX_PATH_BYTES) throw malformed(linkName, 'a link that is too long');
    if (type === 'hardlink') {
      const step = (node: FileNode | undefined, name: string) => node?.children?.get(name);
      const target = namesIn(linkName).reduce(step, this.root);
      if (target && !target.children) return target;
      throw malformed(entry.name.toString('latin1'), 'a hard link to no earlier file');
    }
    const header: FileNode['header'] = { type, mode, sizeBytes, mtimeSeconds: entry.mtime.seconds };
    if (keepsOwners) Object.assign(header, { uid: entry.uid, gid: entry.gid });
    if (type === 'char' || type === 'block') header.device = [entry.devMajor, entry.devMinor];
    if (type === 'symlink') Object.assign(header, { linkName, mode: 0o777 });
    if (xattrs.length > 0) header.xattrs = xattrs;
    if (type === 'file') return { header, content: await contentOf(path, entry, allowance) };
    return type === 'directory' ? { header, children: new Map() } : { header };
  }

  /** A later entry replaces an earlier one, except that a folder keeps what it holds. */
  private async insert(path: string, node: FileNode): Promise<void> {
    const names = namesIn(path);
    const last = names.pop();
    if (last === undefined) {
      if (node.children) return;
      throw malformed(path, 'which must be a folder');
    }
    let { children } = this.root;
    for (const name of names) {
      if (children && !children.has(name)) {
        await this.options.allowance.take(path.length);
        children.set(name, newFolder());
      }
      children = children?.get(name)?.children;
    }
    if (!children) throw malformed(path, 'which lies under something that is not a folder');
    node.children &&= children.get(last)?.children ?? node.children;
    children.set(last, node);
  }
}
