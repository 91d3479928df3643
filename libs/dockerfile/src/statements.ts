import { MAX_BUILD_STEPS, MAX_DOCKERFILE_BYTES } from '@offshoot/contracts';
import { at, quoted, refusal } from './refusal';
import { linesOf } from './text-file';
import { splitWords } from './word';

const STANDARD_FRONTEND =
  /^((index\.)?docker\.io\/)?docker\/dockerfile(-upstream)?(:[\w.-]+)?(@sha256:[0-9a-f]{64})?$/;
const TAKE_HEREDOCS = ['RUN', 'COPY', 'ADD'];

export interface Heredoc {
  /** The word that opens it, such as `<<-"EOF"`. */
  marker: string;
  name: string;
  /** Its name had no quotes. */
  expands: boolean;
  /** As written, and with the tabs that `<<-` removes taken out. */
  raw: string;
  body: string;
}

/** One instruction, with its continuations joined. */
export interface Statement {
  where: string;
  text: string;
  /** In capitals. */
  keyword: string;
  /** Each as written, such as `--from=build`. */
  flags: string[];
  /** What follows the flags. */
  rest: string;
  heredocs: Heredoc[];
  escape: string;
}

/** Checks the parser directives, which end at the first other line, and returns the escape. */
function readDirectives(lines: string[]): string {
  const seen = new Map<string, string>();
  for (const [index, line] of lines.entries()) {
    const [, name, value] = /^#\s*(syntax|escape|check)\s*=(.+)$/is.exec(line.trim()) ?? [];
    if (name === undefined || value === undefined) break;
    at(`line ${index + 1}`, () => {
      const [key, setting] = [name.toLowerCase(), value.trim()];
      if (seen.has(key)) throw refusal(`the ${key} directive is given twice`);
      seen.set(key, setting);
      if (key === 'escape' && setting !== '\\' && setting !== '`') {
        throw refusal(`the escape is \\ or \`, not ${quoted(setting)}`);
      }
      if (key === 'syntax' && !STANDARD_FRONTEND.test(setting)) {
        throw refusal(`the syntax ${quoted(setting)} is not supported, only docker/dockerfile`);
      }
      if (key === 'check' && /error\s*=\s*(true|t|1)\b/i.test(setting)) {
        throw refusal('check=error is not supported, since no build checks run');
      }
    });
  }
  return seen.get('escape') ?? '\\';
}

/** The elements of the exec form, or null if `text` is not a JSON array. */
export function execForm(text: string): string[] | null {
  if (!text.startsWith('[')) return null;
  let items: unknown[];
  try {
    items = JSON.parse(text) as unknown[];
  } catch {
    // Shell text may start with a bracket too.
    return null;
  }
  if (!items.every((item) => typeof item === 'string')) {
    throw refusal('a JSON array must hold only strings');
  }
  if (items.some((item) => /[\0\p{Surrogate}]/u.test(item))) {
    throw refusal('a JSON array must hold no NUL character or lone surrogate');
  }
  return items;
}

/** Splits into words, of which `<< EOF` makes one. */
export function wordsWithMarkers(text: string, escape: string): string[] {
  const words: string[] = [];
  for (const word of splitWords(text, escape)) {
    // A number or a closing bracket makes it the shift in `$((1 << 2))`.
    const opens = /^\d*<<-?$/.test(words.at(-1) ?? '') && /^["'A-Za-z_][^)]*$/.test(word);
    words.push(opens ? `${words.pop()}${word}` : word);
  }
  return words;
}

function splitFlags(text: string, escape: string): { flags: string[]; rest: string } {
  const flags = [];
  let end = 0;
  for (const word of text.startsWith('--') ? splitWords(text, escape) : []) {
    if (!word.startsWith('--')) break;
    end = text.indexOf(word, end) + word.length;
    if (word === '--') break;
    flags.push(word);
  }
  return { flags, rest: text.slice(end).trim() };
}

class StatementReader {
  private index = 0;

  constructor(
    private readonly lines: string[],
    private readonly escape: string,
  ) {}

  /** Null at the end of the file. */
  next(): Statement | null {
    const first = this.nextLine();
    if (first === undefined) return null;
    const where = `line ${this.index}`;
    const text = this.joinContinuations(first).trim();
    // Only a continuation at the very end can join to nothing.
    if (text === '') return null;
    return at(where, () => {
      const word = text.split(/\s/, 1).join('');
      const keyword = word.toUpperCase();
      const { flags, rest } = splitFlags(text.slice(word.length).trim(), this.escape);
      const opens = TAKE_HEREDOCS.includes(keyword) && execForm(rest) === null;
      const heredocs = opens ? wordsWithMarkers(rest, '\\').flatMap((w) => this.heredoc(w)) : [];
      return { where, text, keyword, flags, rest, heredocs, escape: this.escape };
    });
  }

  /** Skips comments and empty lines, as Docker does even inside an instruction. */
  private nextLine(): string | undefined {
    while (this.index < this.lines.length) {
      const line = this.lines[this.index++] ?? '';
      if (/^[^#]/.test(line.trimStart())) return line;
    }
    return undefined;
  }

  private joinContinuations(first: string): string {
    let text = '';
    for (let line: string | undefined = first; line !== undefined; line = this.nextLine()) {
      const trimmed = line.trimEnd();
      if (trimmed.at(-1) !== this.escape || trimmed.at(-2) === this.escape) return text + line;
      text += trimmed.slice(0, -1);
    }
    return text;
  }

  private heredoc(marker: string): Heredoc[] {
    const [, dash, written] = /^\d*<<(-?)([^<]*)$/.exec(marker) ?? [];
    const name = written?.replace(/["'\\]/g, '');
    if (!name) return [];
    const chomp = (line: string) => (dash ? line.replace(/^\t+/, '') : line);
    const lines = [];
    for (;;) {
      const line = this.lines[this.index++];
      if (line === undefined) {
        throw refusal(
          `no line ends the heredoc ${quoted(name)}: that word, with no spaces around it`,
        );
      }
      if (chomp(line) === name) break;
      lines.push(`${line}\n`);
    }
    const expands = !/["']/.test(marker);
    return [{ marker, name, expands, raw: lines.join(''), body: lines.map(chomp).join('') }];
  }
}

export function readStatements(dockerfile: string): Statement[] {
  if (Buffer.byteLength(dockerfile) > MAX_DOCKERFILE_BYTES) {
    throw refusal(`a Dockerfile holds at most ${MAX_DOCKERFILE_BYTES / 1024} KiB`);
  }
  const lines = linesOf(dockerfile);
  const reader = new StatementReader(lines, readDirectives(lines));
  const statements = [];
  for (let statement = reader.next(); statement; statement = reader.next()) {
    if (statements.push(statement) > MAX_BUILD_STEPS) {
      throw refusal(`${statement.where}: a build has at most ${MAX_BUILD_STEPS} instructions`);
    }
  }
  return statements;
}
