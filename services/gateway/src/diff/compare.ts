import { createHash } from 'node:crypto';
import { posix } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { MAX_CHANGES, MAX_PATCH_BYTES, OffshootError, type FileChange } from '@offshoot/contracts';
import { nameBytes, nameText, type IgnoreRules } from '@offshoot/dockerfile';
import { patchOf, type Blob } from './git-patch';
import { garbled, paired, parseSurvey, type Pair, type Side, type Surveyed } from './survey';

const ADVICE = 'narrow it with "path" or "exclude"';
/** Of all the changed paths together. */
const MAX_NAME_BYTES = 32 * 2 ** 20;

/** Runs one of the agent's tools in the sandbox as it was at a step. */
export type Tools = (words: string[], input?: Buffer[]) => AsyncIterable<Buffer>;

const tooLarge = (what: string) => new OffshootError('too_large', `${what}; ${ADVICE}`);

const sideOf = ({ type, mode, uid, gid, sizeBytes }: Surveyed): Side => ({
  type,
  mode,
  uid,
  gid,
  sizeBytes,
});

const looksAlike = ({ before, after }: Pair) =>
  !!before &&
  !!after &&
  before.target === after.target &&
  JSON.stringify(sideOf(before)) === JSON.stringify(sideOf(after));

const mayDiffer = (pair: Pair) =>
  !looksAlike(pair) || (pair.before?.type === 'file' && pair.before.stamp !== pair.after?.stamp);

/** The files under one path, at two steps. */
export class Comparison {
  constructor(
    private readonly tools: { before: Tools; after: Tools },
    private readonly top: string,
    private readonly rules: IgnoreRules,
  ) {}

  async changes(): Promise<FileChange[]> {
    const suspects = await this.suspects();
    const touched = suspects.filter(looksAlike);
    const digests = async (side: 'before' | 'after') => {
      const found = new Map<string, string>();
      let hash = createHash('sha256');
      for await (const { path, bytes, isLast } of this.contents(side, touched)) {
        hash.update(bytes);
        if (!isLast) continue;
        found.set(path, hash.digest('hex'));
        hash = createHash('sha256');
      }
      return found;
    };
    const [old, now] = await Promise.all([digests('before'), digests('after')]);
    return suspects
      .filter((pair) => !looksAlike(pair) || old.get(pair.path) !== now.get(pair.path))
      .map(({ path, before, after }) => ({
        path: nameText(path),
        change: before ? (after ? 'modified' : 'removed') : 'added',
        before: before ? sideOf(before) : null,
        after: after ? sideOf(after) : null,
      }));
  }

  /** Git has no folders, devices or owners, and refuses any path that is in a `.git`. */
  async patch(): Promise<string> {
    const pairs = (await this.suspects()).filter(
      ({ path }) => !/(^|\/)\.git(\/|$)/i.test(this.nameOf(path)),
    );
    const blobs = async (side: 'before' | 'after') => {
      const entries = pairs.flatMap((pair) => pair[side] ?? []);
      if (entries.reduce((sum, { sizeBytes }) => sum + sizeBytes, 0) > MAX_PATCH_BYTES) {
        const { path } = entries.reduce((a, b) => (b.sizeBytes > a.sizeBytes ? b : a));
        const limit = `a patch covers at most ${MAX_PATCH_BYTES / 2 ** 20} MiB of files`;
        throw tooLarge(`${limit}, and the largest is ${JSON.stringify(nameText(path))}`);
      }
      const pieces = new Map<string, Buffer[]>(entries.map(({ path }) => [path, []]));
      for await (const { path, bytes } of this.contents(side, pairs)) pieces.get(path)?.push(bytes);
      return (entry?: Surveyed): Blob | undefined => {
        if (entry?.type === 'symlink')
          return { mode: '120000', bytes: Buffer.from(entry.target, 'latin1') };
        if (entry?.type !== 'file') return undefined;
        const bytes = Buffer.concat(pieces.get(entry.path) ?? []);
        return { mode: entry.mode & 0o100 ? '100755' : '100644', bytes };
      };
    };
    const [old, now] = await Promise.all([blobs('before'), blobs('after')]);
    let text = '';
    for (const { path, before, after } of pairs) {
      text += patchOf(this.nameOf(path), old(before), now(after));
      // Other requests must not wait for a long patch.
      await setImmediate();
    }
    return text;
  }

  /** From the top, or if that is the file itself, from its folder. */
  private nameOf(path: string): string {
    return posix.relative(nameBytes(this.top), path) || posix.basename(path);
  }

  private async suspects(): Promise<Pair[]> {
    const survey = (side: Tools) => parseSurvey(side(['survey', this.top]));
    const suspects: Pair[] = [];
    let [isEmpty, bytes] = [true, 0];
    for await (const pair of paired(survey(this.tools.before), survey(this.tools.after))) {
      isEmpty = false;
      if (!mayDiffer(pair) || this.rules.ignores(nameText(this.nameOf(pair.path)))) continue;
      bytes +=
        pair.path.length + (pair.before?.target.length ?? 0) + (pair.after?.target.length ?? 0);
      if (suspects.push(pair) > MAX_CHANGES || bytes > MAX_NAME_BYTES) {
        throw tooLarge(
          `a diff has at most ${MAX_CHANGES} paths, of ${MAX_NAME_BYTES / 2 ** 20} MiB in all`,
        );
      }
    }
    if (!isEmpty) return suspects;
    throw new OffshootError('not_found', `path: neither step has ${JSON.stringify(this.top)}`);
  }

  /** The bytes of one side's files that have any, in pieces. */
  private async *contents(side: 'before' | 'after', pairs: Pair[]) {
    const files = pairs.flatMap(({ [side]: entry }) =>
      entry?.type === 'file' && entry.sizeBytes > 0 ? entry : [],
    );
    if (files.length === 0) return;
    const names = files.map(({ path }) => Buffer.from(`${path}\0`, 'latin1'));
    let [at, readBytes] = [0, 0];
    for await (let piece of this.tools[side](['contents', this.top], names)) {
      while (piece.length > 0) {
        const file = files[at];
        if (!file) throw garbled();
        const bytes = piece.subarray(0, file.sizeBytes - readBytes);
        const isLast = (readBytes += bytes.length) === file.sizeBytes;
        yield { path: file.path, bytes, isLast };
        piece = piece.subarray(bytes.length);
        if (isLast) [at, readBytes] = [at + 1, 0];
      }
    }
    if (at < files.length) throw garbled();
  }
}
