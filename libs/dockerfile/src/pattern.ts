import { quoted, refusal } from './refusal';

const MAX_GLOB_LENGTH = 1024;
/** Testing this many ranges of a class takes about as long as one step of a match. */
const RANGES_PER_STEP = 16;

/** Hears of the steps that a match takes, and may throw to end it. */
export type Spend = (steps: number) => void;

/** One character, any number of them, or the choice to leave out the next `length` tokens. */
export type Token =
  | { kind: 'one' | 'many'; accepts: (char: string) => boolean; literal?: string; ranges?: number }
  | { kind: 'optional'; length: number };

const anything = () => true;
const notSlash = (char: string) => char !== '/';

export const literal = (char: string): Token => ({
  kind: 'one',
  accepts: (other) => other === char,
  literal: char,
});
export const ANY_CHAR: Token = { kind: 'one', accepts: anything };
export const ANY_TEXT: Token = { kind: 'many', accepts: anything };
const NAME_CHAR: Token = { kind: 'one', accepts: notSlash };
const NAME_TEXT: Token = { kind: 'many', accepts: notSlash };
const ANY_FOLDERS: Token[] = [{ kind: 'optional', length: 2 }, ANY_TEXT, literal('/')];

/**
 * A wildcard pattern. It follows all the ways to match at once, so its time is at most the product
 * of the two lengths; a regular expression made from a user's pattern could run for ever.
 */
export class Pattern {
  /** Text that every match holds. Looking for it first rules out most candidates. */
  private readonly needed: string = '';
  /** What one state counts for, in steps. */
  private readonly weight: number = 1;

  constructor(private readonly tokens: Token[]) {
    let run = '';
    for (let index = 0; index < tokens.length; index++) {
      const token = tokens[index];
      if (token?.kind === 'optional') index += token.length;
      run = token?.kind === 'one' && token.literal !== undefined ? run + token.literal : '';
      if (run.length > this.needed.length) this.needed = run;
      if (token?.kind === 'one' && token.ranges) {
        this.weight = Math.max(this.weight, Math.ceil(token.ranges / RANGES_PER_STEP));
      }
    }
  }

  /** Where the matches that begin at `start` end, shortest first. */
  ends(chars: string[], start = 0, spend?: Spend): number[] {
    const ends = [];
    let states = this.reach([0]);
    for (let index = start; states.size > 0; index++) {
      spend?.(states.size * this.weight);
      if (states.has(this.tokens.length)) ends.push(index);
      const char = chars[index];
      if (char === undefined) break;
      states = this.advance(states, char);
    }
    return ends;
  }

  matches(text: string): boolean {
    if (!text.includes(this.needed)) return false;
    const chars = [...text];
    return this.ends(chars).at(-1) === chars.length;
  }

  matchesPathOrParent(path: string, spend: Spend): boolean {
    if (!path.includes(this.needed)) return false;
    const chars = [...path];
    spend(chars.length);
    return this.ends(chars, 0, spend).some((end) => end === chars.length || chars[end] === '/');
  }

  /** Whether some text that starts with `prefix` could match. */
  mayFollow(prefix: string, spend: Spend): boolean {
    let states = this.reach([0]);
    for (const char of prefix) {
      spend(states.size * this.weight);
      states = this.advance(states, char);
      if (states.size === 0) return false;
    }
    return true;
  }

  private advance(states: Set<number>, char: string): Set<number> {
    const next = [];
    for (const state of states) {
      const token = this.tokens[state];
      if (!token || token.kind === 'optional' || !token.accepts(char)) continue;
      next.push(token.kind === 'one' ? state + 1 : state);
    }
    return this.reach(next);
  }

  /** These states, and those that follow from them with no character. */
  private reach(from: number[]): Set<number> {
    const states = new Set(from);
    for (const state of states) {
      const token = this.tokens[state];
      if (token && token.kind !== 'one') states.add(state + 1);
      if (token?.kind === 'optional') states.add(state + 1 + token.length);
    }
    return states;
  }
}

export const hasWildcard = (text: string) => /[*?[]/.test(text.replace(/\\./gs, ''));

/** Reads `[a-z]` or `[^a-z]`, whose bracket has been taken from `rest`, a reversed list. */
function characterClass(rest: string[], malformed: () => Error): Token {
  const negated = rest.at(-1) === '^' && rest.pop() === '^';
  const member = () => {
    const char = rest.pop();
    const point = (char === '\\' ? rest.pop() : char)?.codePointAt(0);
    if (point === undefined || char === '-' || char === ']') throw malformed();
    return point;
  };
  const ranges: [number, number][] = [];
  do {
    const low = member();
    ranges.push([low, rest.at(-1) === '-' && rest.pop() ? member() : low]);
  } while (rest.at(-1) !== ']');
  rest.pop();
  const holds = (point = 0) => ranges.some(([low, high]) => low <= point && point <= high);
  const accepts = (char: string) => holds(char.codePointAt(0)) !== negated;
  return { kind: 'one', accepts, ranges: ranges.length };
}

/** A glob as Go's `filepath.Match` reads it. With `deep`, `**` also crosses folders. */
export function globTokens(glob: string, deep: boolean): Token[] {
  const malformed = () => refusal(`the pattern ${quoted(glob)} is malformed`);
  const rest = [...glob].reverse();
  if (rest.length > MAX_GLOB_LENGTH) {
    throw refusal(`the pattern ${quoted(glob)} is longer than ${MAX_GLOB_LENGTH} characters`);
  }
  const tokens: Token[] = [];
  for (let char = rest.pop(); char !== undefined; char = rest.pop()) {
    if (char === '*' && deep && rest.at(-1) === '*') {
      rest.pop();
      if (rest.at(-1) === '/') rest.pop();
      if (rest.length === 0) tokens.push(ANY_TEXT);
      // A wildcard's repeat matches nothing more, and would be one more state at every character.
      else if (tokens.at(-1) !== ANY_FOLDERS.at(-1)) tokens.push(...ANY_FOLDERS);
    } else if (char === '*') {
      if (tokens.at(-1) !== NAME_TEXT) tokens.push(NAME_TEXT);
    } else if (char === '?') tokens.push(NAME_CHAR);
    else if (char === '[') tokens.push(characterClass(rest, malformed));
    else {
      const plain = char === '\\' ? rest.pop() : char;
      if (plain === undefined) throw malformed();
      tokens.push(literal(plain));
    }
  }
  return tokens;
}

/** Tests one name of a path against one name of a COPY's source. */
export function nameMatcher(glob: string): (name: string) => boolean {
  const pattern = new Pattern(globTokens(glob, false));
  return (name) => pattern.matches(name);
}
