import { quoted, refusal } from './refusal';

const MAX_NESTING = 32;
const NAME = /\p{Nd}+|[@*#?$!-]|[\p{L}\p{Nd}_]*/uy;
const OPERATOR = /:?[-+?]|##?|%%?|\/\/?|\}/y;

export interface Variable {
  name: string;
  /** Such as `:-` or `##`. Empty if there is none. */
  operator: string;
  operand: Word;
  /** What `/` and `//` put in. */
  replacement: Word;
}

/** Text whose quotes and escapes are resolved, and whose variables are not. */
export type Word = (string | Variable)[];

class WordReader {
  private position = 0;
  private depth = 0;

  constructor(
    private readonly text: string,
    private readonly escape: string,
    private readonly hasQuotes: boolean,
  ) {}

  /** Reads to `stop`, or to the end. A pattern `keepsEscapes`, since they protect its wildcards. */
  read(stop?: string, keepsEscapes = false): Word {
    const word: Word = [];
    for (let char = this.next(); char !== stop; char = this.next()) {
      if (char === undefined) throw this.malformed(`lacks a closing ${stop}`);
      if (char === '$') word.push(this.variable());
      else if (char === this.escape) word.push(keepsEscapes ? char : '', this.next() ?? '');
      else if (char === "'" && this.hasQuotes) word.push(this.singleQuoted());
      else if (char === '"' && this.hasQuotes) this.doubleQuoted(word, keepsEscapes);
      else word.push(char);
    }
    return word;
  }

  private singleQuoted(): string {
    const end = this.text.indexOf("'", this.position);
    if (end < 0) throw this.malformed("lacks a closing '");
    const inside = this.text.slice(this.position, end);
    this.position = end + 1;
    return inside;
  }

  private doubleQuoted(word: Word, keepsEscapes: boolean): void {
    for (let char = this.next(); char !== '"'; char = this.next()) {
      if (char === undefined) throw this.malformed('lacks a closing "');
      const escaped = this.text.charAt(this.position);
      if (char === this.escape && ['"', '$', char].includes(escaped)) {
        word.push(keepsEscapes ? char : '', escaped);
        this.position++;
      } else word.push(char === '$' ? this.variable() : char);
    }
  }

  private variable(): Variable | string {
    const braced = this.text[this.position] === '{' && this.next() === '{';
    const variable: Variable = {
      name: this.take(NAME),
      operator: '',
      operand: [],
      replacement: [],
    };
    if (!braced) return variable.name === '' ? '$' : variable;
    const operator = this.take(OPERATOR);
    if (this.position === this.text.length && operator !== '}') {
      throw this.malformed('lacks a closing }');
    }
    if (variable.name === '' || operator === '') throw this.malformed('has a bad substitution');
    if (operator === '}') return variable;
    if (++this.depth > MAX_NESTING) throw this.malformed(`nests over ${MAX_NESTING} variables`);
    const replaces = operator.startsWith('/');
    variable.operator = operator;
    variable.operand = this.read(replaces ? '/' : '}', /[#%/]/.test(operator));
    if (replaces) variable.replacement = this.read('}', true);
    this.depth--;
    return variable;
  }

  private next(): string | undefined {
    return this.position < this.text.length ? this.text[this.position++] : undefined;
  }

  private take(sticky: RegExp): string {
    sticky.lastIndex = this.position;
    const taken = sticky.exec(this.text)?.[0] ?? '';
    this.position += taken.length;
    return taken;
  }

  private malformed(problem: string) {
    return refusal(`${quoted(this.text)} ${problem}`);
  }
}

export const parseWord = (text: string, escape = '\\'): Word =>
  new WordReader(text, escape, true).read();

/** For a heredoc's body, in which quotes are ordinary characters. */
export const parseBody = (text: string): Word => new WordReader(text, '\\', false).read();

/** A word's text, or null if that depends on a variable. */
export const constantOf = (word: Word): string | null =>
  word.every((part) => typeof part === 'string') ? word.join('') : null;

/** Splits at white space that is not quoted or escaped. The pieces keep their quotes and escapes. */
export function splitWords(text: string, escape: string): string[] {
  const words = [];
  let start = 0;
  let quote = '';
  for (let index = 0; index < text.length; index++) {
    const char = text.charAt(index);
    if (char === escape && quote !== "'") index++;
    else if (char === quote) quote = '';
    else if (quote !== '') continue;
    else if (char === '"' || char === "'") quote = char;
    else if (/\s/.test(char)) {
      words.push(text.slice(start, index));
      start = index + 1;
    }
  }
  return [...words, text.slice(start)].filter((word) => word !== '');
}
