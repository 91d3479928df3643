import { createHash } from 'node:crypto';
import {
  applyMode,
  nameText,
  quoted,
  TAR_END,
  tarHeader,
  tarPadding,
  type CopyAction,
  type TarHeader,
} from '@offshoot/dockerfile';
import type { Allowance } from './allowance';
import { isArchive } from './archives';
import type { Content, FileNode } from './file-tree';
import type { Item } from './select';

/** Files by their paths under the destination, each folder before what it holds. */
export type Files = Map<string, FileNode>;

/** What one COPY or ADD puts in a guest, in the order of its sources. */
export class Parcel {
  readonly parts: ({ files: Files } | { archive: Content; label: string })[] = [];
  /** For each thing that the sources named, whether it needs the destination to be a folder. */
  readonly spreads: boolean[] = [];

  constructor(
    private readonly action: Pick<CopyAction, 'mode'>,
    private readonly allowance: Allowance,
  ) {}

  /** With `unpacks`, a tar stands for what it holds. */
  async add({ name, node }: Item, unpacks: boolean): Promise<void> {
    const label = quoted(nameText(name));
    if (unpacks && node.content && (await isArchive(node.content.read(), label))) {
      this.parts.push({ archive: node.content, label });
      this.spreads.push(true);
      return;
    }
    const last = this.parts.at(-1);
    const files: Files = last && 'files' in last ? last.files : new Map<string, FileNode>();
    if (!last || !('files' in last)) this.parts.push({ files });
    this.spreads.push(node.children !== undefined);
    await this.gather(files, '', node.children ?? new Map([[name, node]]), new Map());
  }

  /** Covers names, modes, owners, attributes, links and bytes, but not times. */
  async digest(): Promise<string> {
    const hash = createHash('sha256').update(JSON.stringify(this.spreads));
    for (const part of this.parts) {
      hash.update('files' in part ? 'files' : `archive ${part.archive.sha256}`);
      for (const { header, content } of 'files' in part ? this.entries(part.files) : []) {
        await this.allowance.pace();
        hash.update(tarHeader({ ...header, mtimeSeconds: 0 })).update(content?.sha256 ?? '');
      }
    }
    return hash.digest('hex');
  }

  async *tar(files: Files): AsyncGenerator<Buffer> {
    for (const { header, content } of this.entries(files)) {
      yield tarHeader(header);
      if (!content || !header.sizeBytes) continue;
      yield* content.read();
      yield tarPadding(header.sizeBytes);
    }
    yield TAR_END;
  }

  /**
   * By name, so that the order of the context's tar does not matter. Each source has `copies` of
   * its own, or a file that two sources name would arrive as two hard links.
   */
  private async gather(
    files: Files,
    prefix: string,
    children: Files,
    copies: Map<FileNode, FileNode>,
  ): Promise<void> {
    for (const [name, node] of [...children].sort(([a], [b]) => (a < b ? -1 : 1))) {
      await this.allowance.take(prefix.length + name.length);
      const copy = copies.get(node) ?? { ...node };
      copies.set(node, copy);
      files.set(prefix + name, copy);
      if (node.children) await this.gather(files, `${prefix}${name}/`, node.children, copies);
    }
  }

  private *entries(files: Files): Generator<{ header: TarHeader; content?: Content }> {
    const firstNames = new Map<FileNode, string>();
    for (const [name, node] of files) {
      const header = { ...node.header, name };
      const change = header.type === 'symlink' ? undefined : this.action.mode;
      if (change) header.mode = applyMode(change, header.mode, header.type === 'directory');
      const linkName = firstNames.get(node);
      if (linkName === undefined) yield { header, content: node.content };
      else yield { header: { ...header, type: 'hardlink', linkName, sizeBytes: 0 } };
      if (node.content && linkName === undefined) firstNames.set(node, name);
    }
  }
}
