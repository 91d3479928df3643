import { setMaxListeners } from 'node:events';
import { posix } from 'node:path';
import type { Entry, Tree } from './tree';

const PARALLEL_FILES = 8;
const MAX_DEPTH = 256;

export interface Side {
  tree: Tree;
  path: string;
}

export interface CopyOptions {
  /** Copies what the source points to, if it is a link. Links below it stay links. */
  followLink?: boolean;
  warn(message: string): void;
  signal?: AbortSignal;
}

export interface CopyTotals {
  files: number;
  folders: number;
  links: number;
  skipped: number;
  bytes: number;
}

/** A name that a guest gives must be one step down, and nothing else. */
const isPlainName = (name: string) => !['', '.', '..'].includes(name) && !/[/\0]/.test(name);

/** Not `join`, which would resolve `link/..` by its spelling. */
const below = (folder: string, name: string) => `${folder.replace(/\/+$/, '')}/${name}`;

/** Where the source lands, by the rules of `docker cp`. The source's side has no say in it. */
async function landing(source: Side, entry: Entry, { tree, path }: Side): Promise<string> {
  if (tree.guardsLinks && (await tree.stat(path, false))?.type === 'symlink') {
    throw new Error(`${path} is a symbolic link: name its target, or write ${path}/ for a folder`);
  }
  const present = await tree.stat(path, true);
  if (present?.type === 'directory') {
    const name = posix.basename(source.path);
    const isContents = !isPlainName(name) || /^~\/*$/.test(source.path);
    if (isContents && entry.type !== 'directory') throw new Error(`${source.path} is not a folder`);
    return below(path, isContents ? '.' : name);
  }
  if (present?.type === 'other') throw new Error(`${path} is neither a file nor a folder`);
  if (entry.type === 'directory') {
    if (present) throw new Error(`cannot copy a folder onto the file ${path}`);
    return path.replace(/\/+$/, '');
  }
  if (/\/\.?$/.test(path)) throw new Error(`there is no folder ${path}`);
  return path;
}

/** Copies a file, a link or a folder. It stops at the first failure, and leaves no partial file. */
export async function copy(source: Side, target: Side, options: CopyOptions): Promise<CopyTotals> {
  const totals = { files: 0, folders: 0, links: 0, skipped: 0, bytes: 0 };
  const running = new Set<Promise<void>>();
  const lastSteps: (() => Promise<void>)[] = [];
  const failures: unknown[] = [];
  if (options.signal) setMaxListeners(0, options.signal);

  async function copyLeaf(from: string, to: string, entry: Entry): Promise<void> {
    if (entry.symlinkTarget !== null && entry.type === 'symlink') {
      await target.tree.link(to, entry.symlinkTarget);
      totals.links++;
    } else if (entry.type === 'file') {
      const content = await source.tree.read(from);
      await target.tree.write(to, entry, content).finally(() => content.destroy());
      totals.files++;
      totals.bytes += entry.sizeBytes;
    } else {
      options.warn(`skipped ${from}: it is not a file, a folder or a link`);
      totals.skipped++;
    }
  }

  async function walk(from: string, to: string, entry: Entry, depth: number): Promise<void> {
    options.signal?.throwIfAborted();
    if (failures.length > 0) throw failures[0];
    if (entry.type !== 'directory') {
      const task: Promise<void> = copyLeaf(from, to, entry)
        .catch((error: unknown) => void failures.push(error))
        .finally(() => running.delete(task));
      running.add(task);
      if (running.size >= PARALLEL_FILES) await Promise.race(running);
      return;
    }
    if (depth > MAX_DEPTH) throw new Error(`${source.path} is over ${MAX_DEPTH} folders deep`);
    lastSteps.push(await target.tree.makeFolder(to, entry.mode));
    totals.folders++;
    for await (const child of source.tree.list(from)) {
      if (!isPlainName(child.name)) {
        throw new Error(`${from} lists the impossible name ${JSON.stringify(child.name)}`);
      }
      await walk(below(from, child.name), below(to, child.name), child, depth + 1);
    }
  }

  const follow = (options.followLink ?? false) || /\/\.?$/.test(source.path);
  const entry = await source.tree.stat(source.path, follow);
  if (!entry) throw new Error(`there is no ${source.path}`);
  if (entry.type === 'other') throw new Error(`${source.path} is not a file, a folder or a link`);
  const to = await landing(source, entry, target);
  await walk(source.path, to, entry, 0).catch((error: unknown) => failures.push(error));
  await Promise.all(running);
  options.signal?.throwIfAborted();
  if (failures.length > 0) throw failures[0];
  // Innermost first, since a folder's own mode may shut us out of it.
  for (const step of lastSteps.reverse()) await step();
  return totals;
}
