import { ANY_CHAR, ANY_TEXT, literal, Pattern, type Token } from './pattern';
import { quoted, refusal } from './refusal';
import type { Variable, Word } from './word';

const MAX_WORD_LENGTH = 512 * 1024;
/** Characters written and compared. Real files use thousands. */
const MAX_WORK = 8_000_000;

export type Variables = ReadonlyMap<string, string>;

/** In a variable's pattern only `*` and `?` are wild, and both match a slash. */
function shellTokens(pattern: string): Token[] {
  return [...pattern.matchAll(/\\?./gsu)].map(([piece]) => {
    if (piece === '*') return ANY_TEXT;
    return piece === '?' ? ANY_CHAR : literal([...piece].at(-1) ?? piece);
  });
}

/** Gives words their values. One build shares one, which bounds what its text can grow to. */
export class Expander {
  private work = 0;

  expand(word: Word, variables: Variables): string {
    let text = '';
    for (const part of word) {
      text = this.append(text, typeof part === 'string' ? part : this.valueOf(part, variables));
    }
    return text;
  }

  private valueOf(variable: Variable, variables: Variables): string {
    const { name, operator } = variable;
    const value = variables.get(name) ?? '';
    const operand = () => this.expand(variable.operand, variables);
    const absent = operator.startsWith(':') ? value === '' : !variables.has(name);
    switch (operator.replace(':', '')) {
      case '':
        return value;
      case '-':
        return absent ? operand() : value;
      case '+':
        return absent ? '' : operand();
      case '?': {
        if (!absent) return value;
        const reason = operand();
        throw refusal(`${name} has no value${reason && `: ${quoted(reason)}`}`);
      }
      case '/':
      case '//':
        return this.replace(
          value,
          operand(),
          this.expand(variable.replacement, variables),
          operator === '//',
        );
      default:
        return this.trim(value, operand(), operator);
    }
  }

  /** `#` cuts the start and `%` the end. Doubled, they cut as much as they can. */
  private trim(value: string, pattern: string, operator: string): string {
    this.spend(value.length);
    const turn = <T>(list: T[]) => (operator.startsWith('%') ? list.reverse() : list);
    const chars = turn([...value]);
    const ends = new Pattern(turn(shellTokens(pattern))).ends(chars, 0, this.spend);
    return turn(chars.slice(ends.at(operator.length === 1 ? 0 : -1) ?? 0)).join('');
  }

  private replace(value: string, glob: string, replacement: string, all: boolean): string {
    this.spend(value.length);
    const pattern = new Pattern(shellTokens(glob));
    if (value === '') return pattern.matches('') ? replacement : '';
    const chars = [...value];
    let text = '';
    for (let index = 0; index < chars.length;) {
      const end = pattern.ends(chars, index, this.spend).at(-1) ?? index;
      if (end === index) text += chars[index++];
      else if (!all) return text + replacement + chars.slice(end).join('');
      else [text, index] = [this.append(text, replacement), end];
    }
    return text;
  }

  private append(text: string, more: string): string {
    this.spend(more.length);
    if (text.length + more.length <= MAX_WORD_LENGTH) return text + more;
    throw refusal(`a value grows beyond ${MAX_WORD_LENGTH / 1024} KiB`);
  }

  private readonly spend = (work: number): void => {
    this.work += work;
    if (this.work > MAX_WORK) throw refusal('the variables take too much work to expand');
  };
}
