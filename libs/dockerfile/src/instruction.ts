import type { Word } from './word';

/** The exec form's words, or text for the shell. */
export type Command = string[] | string;

export interface Pair {
  name: Word;
  value: Word;
}

export interface CopyInstruction {
  kind: 'copy';
  /** ADD, which also unpacks archives and fetches URLs. */
  isAdd: boolean;
  /** A stage's name or number, or an image. */
  from?: string;
  /** The upload to copy from, if it is not the request's. */
  context?: string;
  sources: ({ path: Word } | { name: string; text: Word })[];
  destination: Word;
  owner?: Word;
  mode?: Word;
  checksum?: Word;
  link: boolean;
}

export type InstructionBody =
  | { kind: 'from'; image: Word; platform?: Word; name?: string }
  | { kind: 'arg'; args: { name: string; value?: Word }[] }
  | { kind: 'env' | 'label'; pairs: Pair[] }
  | { kind: 'expose'; ports: Word[] }
  | { kind: 'workdir' | 'user'; value: Word }
  | { kind: 'shell'; argv: string[] }
  | { kind: 'cmd' | 'entrypoint'; command: Command }
  | { kind: 'run'; command: Command; user?: string }
  /** A heredoc that names its own interpreter. */
  | { kind: 'script'; text: string }
  | CopyInstruction;

/** A line of a Dockerfile or an item of a list of steps, with its variables yet to be expanded. */
export type Instruction = InstructionBody & {
  /** `line 3` or `step 3`. */
  where: string;
  /** For the log. */
  summary: string;
  noCache: boolean;
};

const MAX_SUMMARY_LENGTH = 200;

/** A URL's login and query may be secrets. In a JSON array, `",` ends a URL. */
const withoutSecrets = (text: string) =>
  text.replace(/https?:\/\/(?:(?!",)\S)*/gi, (url) =>
    url.replace(/^(\w+:\/\/)[^/?]*@/, '$1').replace(/\?.*/, '?…'),
  );

/** One short line, fit for a log. */
export function summarise(text: string): string {
  const line = withoutSecrets(text)
    .replace(/[\s\p{Cc}]+/gu, ' ')
    .trim();
  return line.length > MAX_SUMMARY_LENGTH ? `${line.slice(0, MAX_SUMMARY_LENGTH)}…` : line;
}
