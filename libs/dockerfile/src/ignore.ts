import { posix } from 'node:path';
import { ANY_TEXT, globTokens, Pattern, type Spend } from './pattern';
import { at, quoted, refusal } from './refusal';
import { linesOf } from './text-file';

export const MAX_IGNORE_BYTES = 64 * 1024;
/** Nothing else runs while one path is matched. A plain rule takes a few steps a character. */
const MAX_STEPS_PER_PATH = 500_000;

interface Rule {
  pattern: Pattern;
  /** It began with `!`. */
  keeps: boolean;
}

const clean = (path: string) => posix.normalize(path).replace(/(?<=.)\/$/s, '');

function parseRule(line: string): Rule {
  const keeps = line.startsWith('!');
  const written = keeps ? line.slice(1).trim() : line;
  if (written === '') throw refusal('"!" needs a pattern');
  // Docker cleans and trims a pattern as it reads the file, and again as it compiles it.
  const once = clean(written).replace(/^\/(?=.)/s, '');
  const glob = clean(keeps ? once.trimEnd() : once.trim());
  // Docker takes `**` and then plain text for an ending, so `**.log` matches `a/b.log`.
  const ending = /^\*\*([^/*?[\]\\][^*?[\]\\]*)$/.exec(glob)?.[1];
  const tokens = ending ? [ANY_TEXT, ...globTokens(ending, false)] : globTokens(glob, true);
  return { pattern: new Pattern(tokens), keeps };
}

/** A `.dockerignore`. Paths are relative to the context, with no `.` or `..` and no outer slash. */
export class IgnoreRules {
  private readonly rules: Rule[];

  /** `name` is for errors. */
  constructor(
    text: string,
    private readonly name = '.dockerignore',
  ) {
    if (Buffer.byteLength(text) > MAX_IGNORE_BYTES) {
      throw refusal(`${name} holds more than ${MAX_IGNORE_BYTES / 1024} KiB`);
    }
    this.rules = linesOf(text).flatMap((line, index) =>
      line.startsWith('#') || line.trim() === ''
        ? []
        : [at(`${name}, line ${index + 1}`, () => parseRule(line.trim()))],
    );
  }

  /** The last rule that matches the path, or a folder above it, decides. */
  ignores(path: string): boolean {
    const spend = this.budgetFor(path);
    const last = this.rules.findLast(({ pattern }) => pattern.matchesPathOrParent(path, spend));
    return last?.keeps === false;
  }

  /** Whether an ignored folder may hold something that is kept, and so must be looked into. */
  mayKeepBelow(folder: string): boolean {
    const spend = this.budgetFor(folder);
    return this.rules.some(({ pattern, keeps }) => keeps && pattern.mayFollow(`${folder}/`, spend));
  }

  private budgetFor(path: string): Spend {
    let spent = 0;
    return (steps) => {
      if ((spent += steps) <= MAX_STEPS_PER_PATH) return;
      throw refusal(
        `${this.name} takes too much work to match ${quoted(path)}; use fewer wildcards`,
      );
    };
  }
}
