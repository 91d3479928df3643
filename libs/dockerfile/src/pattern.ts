import { quoted, refusal } from './refusal';

/** One character, any number of them, or the choice to leave out the next `length` tokens. */
export type Token =
  | { kind: 'one' | 'many'; accepts: (char: string) => boolean; literal?: string }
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

  constructor(private readonly tokens: Token[]) {
    let run = '';
    for (let index = 0; index < tokens.length; index++) {
      const token = tokens[index];
      if (token?.kind === 'optional') index += token.length;
      run = token?.kind === 'one' && token.literal !== undefined ? run + token.literal : '';
      if (run.length > this.needed.length) this.needed = run;
    }
  }

  /** Where the matches that begin at `start` end, shortest first. `spend` hears of the work. */
  ends(chars: string[], start = 0, spend?: (steps: number) => void): number[] {
    const ends = [];
    let states = this.reach([0]);
    for (let index = start; states.size > 0; index++) {
      spend?.(states.size);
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

  matchesPathOrParent(path: string): boolean {
    if (!path.includes(this.needed)) return false;
    const chars = [...path];
    return this.ends(chars).some((end) => end === chars.length || chars[end] === '/');
  }

  /** Whether some text that starts with `prefix` could match. */
  mayFollow(prefix: string): boolean {
    return [...prefix].reduce((now, char) => this.advance(now, char), this.reach([0])).size > 0;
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
  return { kind: 'one', accepts: (char) => holds(char.codePointAt(0)) !== negated };
}

/** A glob as Go's `filepath.Match` reads it. With `deep`, `**` also crosses folders. */
export function globTokens(glob: string, deep: boolean): Token[] {
  const malformed = () => refusal(`the pattern ${quoted(glob)} is malformed`);
  const rest = [...glob].reverse();
  const tokens: Token[] = [];
  for (let char = rest.pop(); char !== undefined; char = rest.pop()) {
    if (char === '*' && deep && rest.at(-1) === '*') {
      rest.pop();
      if (rest.at(-1) === '/') rest.pop();
      tokens.push(...(rest.length === 0 ? [ANY_TEXT] : ANY_FOLDERS));
    } else if (char === '*') tokens.push(NAME_TEXT);
    else if (char === '?') tokens.push(NAME_CHAR);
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
