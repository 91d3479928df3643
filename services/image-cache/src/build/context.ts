import { buffer } from 'node:stream/consumers';
import { hasCode, OffshootError } from '@offshoot/contracts';
import {
  decodeText,
  IgnoreRules,
  located,
  MAX_CONTEXT_BYTES,
  MAX_IGNORE_BYTES,
} from '@offshoot/dockerfile';
import { compressionOf, MAGIC_BYTES } from '@offshoot/oci';
import { Allowance } from './allowance';
import { decompressed } from './archives';
import { FileTree, readFile } from './file-tree';
import type { Spool } from './spool';

/** In Docker's order of preference. */
const IGNORE_FILES = ['Dockerfile.dockerignore', '.dockerignore'];

async function ownRules(tree: FileTree): Promise<IgnoreRules> {
  for (const name of IGNORE_FILES) {
    const { content, header } = tree.resolve(name) ?? {};
    if (!content) continue;
    if ((header?.sizeBytes ?? 0) > MAX_IGNORE_BYTES) {
      throw new OffshootError('too_large', `${name} holds over ${MAX_IGNORE_BYTES / 1024} KiB`);
    }
    return new IgnoreRules(decodeText(name, await buffer(content.read())), name);
  }
  return new IgnoreRules('');
}

/** Indexes an uploaded context, less what `dockerignore`, or else its own rules, leave out. */
export async function readContext(
  upload: string,
  dockerignore: string | undefined,
  { spool, allowance }: { spool: Spool; allowance: Allowance },
): Promise<FileTree> {
  try {
    const isCompressed = compressionOf(await buffer(readFile(upload, 0, MAGIC_BYTES)));
    const path = isCompressed ? await spool.keep(decompressed(readFile(upload), 'it')) : upload;
    const options = { allowance, maxBytes: MAX_CONTEXT_BYTES, keepsOwners: false };
    const tree = await FileTree.read(path, options);
    await tree.prune(
      dockerignore === undefined ? await ownRules(tree) : new IgnoreRules(dockerignore),
    );
    return tree;
  } catch (error) {
    const isBad = hasCode(error, 'invalid_image');
    throw located('context', isBad ? new OffshootError('invalid_request', error.message) : error);
  }
}

/** Reads each of a build's contexts when a step first needs it. They share one set of limits. */
export function contextReader(
  request: { context?: string; dockerignore?: string },
  uploads: Map<string, string>,
  spool: Spool,
  signal: AbortSignal,
): (digest: string | undefined) => Promise<FileTree | null> {
  const limits = { spool, allowance: new Allowance('it', signal) };
  const trees = new Map<string, FileTree>();
  return async (digest = request.context) => {
    const upload = uploads.get(digest ?? '');
    if (upload === undefined) return null;
    const tree = trees.get(upload) ?? (await readContext(upload, request.dockerignore, limits));
    trees.set(upload, tree);
    return tree;
  };
}
