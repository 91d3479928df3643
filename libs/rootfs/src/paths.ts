import { OffshootError } from '@offshoot/contracts';
import { quoteName } from '@offshoot/tar-reader';
import { LIMITS, type Budget } from './limits';
import { folder, markFresh, type Folder, type Node, type Tree } from './tree';

const SLASH = 0x2f;

function badPath(path: Buffer, problem: string): OffshootError {
  return new OffshootError('invalid_image', `${quoteName(path)} ${problem}`);
}

/** The names in a tar's path, in bytes as latin1. A leading slash means the image's root. */
export function splitPath(path: Buffer): string[] {
  if (path.length > LIMITS.pathBytes) {
    const problem = `is longer than ${LIMITS.pathBytes} bytes`;
    throw new OffshootError('too_large', `${quoteName(path)} ${problem}`);
  }
  const names: string[] = [];
  for (let start = 0, end; start < path.length; start = end + 1) {
    end = path.indexOf(SLASH, start);
    if (end < 0) end = path.length;
    // Not a slice of the whole path's text, which it would keep in memory.
    const name = path.toString('latin1', start, end);
    if (name === '' || name === '.') continue;
    if (name !== '..') names.push(name);
    else if (names.pop() === undefined) throw badPath(path, "escapes the image's root");
  }
  return names;
}

export function checkName(name: string, path: Buffer): void {
  if (name.length > LIMITS.nameBytes) {
    throw badPath(path, `has a name of more than ${LIMITS.nameBytes} bytes`);
  }
}

/** Finds folders as a process whose root is the image's would, so no link leads out of it. */
export class Paths {
  constructor(
    private readonly tree: Tree,
    private readonly budget: Budget,
  ) {}

  /** Null if there is no such folder. `path` is for messages. */
  async find(names: string[], path: Buffer): Promise<Folder | null> {
    const last = (await this.resolve(names, path)).at(-1) ?? { node: this.tree.root };
    return last.node?.kind === 'directory' ? last.node : null;
  }

  /** Makes the folders that are missing. Null if something else is in the way. */
  async make(names: string[], path: Buffer): Promise<Folder | null> {
    const steps = await this.resolve(names, path);
    if (steps.some(({ node }) => node && node.kind !== 'directory')) return null;
    let parent = this.tree.root;
    for (const { name, node } of steps) {
      if (node?.kind === 'directory') {
        markFresh(parent, name);
        parent = node;
      } else {
        const made = folder(null);
        checkName(name, path);
        await this.tree.add(parent, name, made);
        parent = made;
      }
    }
    return parent;
  }

  /** The same place, by a path with no symbolic link in it. Its end need not exist. */
  private async resolve(names: string[], path: Buffer): Promise<{ name: string; node?: Node }[]> {
    const steps: { name: string; node?: Node }[] = [];
    const ahead = names.toReversed();
    let hops = 0;
    for (let name = ahead.pop(); name !== undefined; name = ahead.pop()) {
      this.budget.spend('steps', 1);
      if (name === '..') steps.pop();
      if (name === '' || name === '.' || name === '..') continue;
      const parent = steps.length > 0 ? steps.at(-1)?.node : this.tree.root;
      const node =
        parent?.kind === 'directory'
          ? (parent.children ?? (await this.tree.children(parent))).get(name)
          : undefined;
      if (node?.kind === 'symlink') {
        if (++hops > LIMITS.symlinkHops) throw badPath(path, 'is behind a loop of symbolic links');
        const { target } = await this.tree.details(node);
        if (target.startsWith('/')) steps.length = 0;
        ahead.push(...target.split('/').reverse());
      } else if (steps.push({ name, node }) > LIMITS.depth) {
        const problem = `is more than ${LIMITS.depth} folders deep`;
        throw new OffshootError('too_large', `${quoteName(path)} ${problem}`);
      }
    }
    return steps;
  }
}
