import {
  summarise,
  type Command,
  type Instruction,
  type InstructionBody,
  type Pair,
} from './instruction';
import { at, quoted, refusal } from './refusal';
import { execForm, readStatements, wordsWithMarkers, type Statement } from './statements';
import { checkChecksum, checkMode, checkUser, parsePort, parseSource } from './values';
import { constantOf, parseBody, parseWord, splitWords, type Word } from './word';

const AUTHORS_LABEL = 'org.opencontainers.image.authors';

const FLAGS = new Map([
  ['FROM', ['platform']],
  ['COPY', ['from', 'chown', 'chmod', 'link']],
  ['ADD', ['chown', 'chmod', 'link', 'checksum']],
]);

const UNSUPPORTED = new Map([
  ['VOLUME', "a sandbox's whole disk is kept already"],
  ['HEALTHCHECK', "use the build's ready check"],
  ['ONBUILD', 'write the instruction in the build that needs it'],
  ['STOPSIGNAL', 'a sandbox is paused or deleted without a signal'],
]);

type Flags = Map<string, Word>;

function parseFlags({ keyword, flags, escape }: Statement): Flags {
  const parsed: Flags = new Map();
  for (const flag of flags) {
    const [, name = '', value] = /^--([^=]*)(?:=(.*))?$/s.exec(flag) ?? [];
    if (!FLAGS.get(keyword)?.includes(name)) {
      throw refusal(`${keyword} ${summarise(`--${name}`)} is not supported`);
    }
    if (parsed.has(name)) throw refusal(`--${name} is given twice`);
    if (!value && name !== 'link') throw refusal(`--${name} needs a value, as in --${name}=VALUE`);
    parsed.set(name, parseWord(value ?? 'true', escape));
  }
  return parsed;
}

/** Checks a word now, unless it has a variable and must wait for its value. */
function checked<Given extends Word | undefined>(word: Given, check: (text: string) => unknown) {
  const text = word && constantOf(word);
  if (text) check(text);
  return word;
}

function parseFrom({ rest, escape }: Statement, flags: Flags): InstructionBody {
  const [image = '', ...more] = splitWords(rest, escape);
  const name = more[1]?.toLowerCase();
  if (more.length > 0 && (more.length !== 2 || more[0]?.toUpperCase() !== 'AS')) {
    throw refusal('FROM takes an image, and then perhaps AS and a name');
  }
  if (name !== undefined && !/^[a-z][\w.-]*$/.test(name)) {
    throw refusal(`${quoted(name)} cannot name a stage: use a letter, then letters, digits, ._-`);
  }
  return { kind: 'from', image: parseWord(image, escape), platform: flags.get('platform'), name };
}

function splitAtEquals(word: string): [string, string | undefined] {
  const equals = word.indexOf('=');
  if (equals === 0) throw refusal(`${quoted(word)} has no name before its "="`);
  return equals < 0 ? [word, undefined] : [word.slice(0, equals), word.slice(equals + 1)];
}

function parsePairs({ keyword, rest, escape }: Statement): Pair[] {
  const pair = (name: string, value?: string) => {
    if (value === undefined) throw refusal(`${keyword} takes NAME=VALUE, not ${quoted(name)}`);
    return { name: parseWord(name, escape), value: parseWord(value, escape) };
  };
  const words = splitWords(rest, escape);
  const [first = ''] = words;
  // The old form, `ENV NAME the rest of the line`.
  if (!first.includes('=')) return [pair(first, rest.slice(first.length).trim() || undefined)];
  return words.map((word) => pair(...splitAtEquals(word)));
}

function parseArg({ rest, escape }: Statement): InstructionBody {
  const args = splitWords(rest, escape)
    .map(splitAtEquals)
    .map(([name, value]) => ({
      name,
      value: value === undefined ? undefined : parseWord(value, escape),
    }));
  return { kind: 'arg', args };
}

const commandOf = ({ rest }: Statement): Command => execForm(rest) ?? rest;

function parseRun(statement: Statement): InstructionBody {
  const { rest, heredocs } = statement;
  const [first] = heredocs;
  if (!first) {
    const command = commandOf(statement);
    if (command.length === 0) throw refusal('RUN needs a command');
    return { kind: 'run', command };
  }
  if (wordsWithMarkers(rest, '\\').length > 1) {
    const bodies = heredocs.map(({ raw, name }) => `\n${raw}${name}`);
    return { kind: 'run', command: rest + bodies.join('') };
  }
  const { body } = first;
  return body.startsWith('#!') ? { kind: 'script', text: body } : { kind: 'run', command: body };
}

function parseCopy(statement: Statement, flags: Flags): InstructionBody {
  const { keyword, rest, escape } = statement;
  const isAdd = keyword === 'ADD';
  const words = execForm(rest) ?? wordsWithMarkers(rest, escape);
  const destination = words.pop();
  if (destination === undefined || words.length === 0) {
    throw refusal(`${keyword} needs a source and a destination`);
  }
  const checksum = checked(flags.get('checksum'), checkChecksum);
  if (checksum && words.length > 1) throw refusal('--checksum goes with a single source');
  const unread = [...statement.heredocs];
  const sources = words.map((word) => {
    const heredoc = word === unread[0]?.marker ? unread.shift() : undefined;
    if (!heredoc) {
      const check = (text: string) => parseSource(text, isAdd, checksum && '');
      return { path: checked(parseWord(word, escape), check) };
    }
    const { name, body, expands } = heredoc;
    if (checksum) throw refusal('--checksum goes with an http or https source');
    if (/^\.\.?$|\//.test(name)) throw refusal(`${quoted(name)} cannot name a file`);
    return { name, text: expands ? parseBody(body) : [body] };
  });
  if (unread.length > 0) throw refusal('a heredoc cannot be the destination');

  const constant = (flag: string) => {
    const word = flags.get(flag);
    const text = word && constantOf(word);
    if (text === null) throw refusal(`--${flag} takes no variable`);
    return text;
  };
  const link = constant('link')?.toLowerCase() ?? 'false';
  if (link !== 'true' && link !== 'false') throw refusal('--link is true or false');
  return {
    kind: 'copy',
    isAdd,
    from: constant('from'),
    sources,
    destination: parseWord(destination, escape),
    owner: checked(flags.get('chown'), checkUser),
    mode: checked(flags.get('chmod'), checkMode),
    checksum,
    link: link === 'true',
  };
}

function parseShell({ rest }: Statement): InstructionBody {
  const argv = execForm(rest);
  if (!argv?.length) throw refusal('SHELL takes a JSON array, such as ["/bin/bash", "-c"]');
  return { kind: 'shell', argv };
}

function parseExpose({ rest, escape }: Statement): InstructionBody {
  const check = (text: string) => text.trim().split(/\s+/).forEach(parsePort);
  const ports = splitWords(rest, escape).map((port) => checked(parseWord(port, escape), check));
  return { kind: 'expose', ports };
}

const PARSERS: Record<string, (statement: Statement, flags: Flags) => InstructionBody> = {
  FROM: parseFrom,
  ARG: parseArg,
  RUN: parseRun,
  COPY: parseCopy,
  ADD: parseCopy,
  SHELL: parseShell,
  EXPOSE: parseExpose,
  ENV: (statement) => ({ kind: 'env', pairs: parsePairs(statement) }),
  LABEL: (statement) => ({ kind: 'label', pairs: parsePairs(statement) }),
  MAINTAINER: ({ rest }) => ({ kind: 'label', pairs: [{ name: [AUTHORS_LABEL], value: [rest] }] }),
  WORKDIR: ({ rest, escape }) => ({ kind: 'workdir', value: parseWord(rest, escape) }),
  USER: ({ rest, escape }) => ({
    kind: 'user',
    value: checked(parseWord(rest, escape), checkUser),
  }),
  CMD: (statement) => ({ kind: 'cmd', command: commandOf(statement) }),
  ENTRYPOINT: (statement) => ({ kind: 'entrypoint', command: commandOf(statement) }),
};

function parseStatement(statement: Statement): Instruction {
  const { where, text, keyword, rest } = statement;
  const instead = UNSUPPORTED.get(keyword);
  if (instead) throw refusal(`${keyword} is not supported: ${instead}`);
  // A keyword is in capitals, so it names nothing that every object has.
  const parser = PARSERS[keyword];
  if (!parser) throw refusal(`${quoted(text.slice(0, keyword.length))} is not an instruction`);
  const flags = parseFlags(statement);
  if (rest === '') throw refusal(`${keyword} needs an argument`);
  return { ...parser(statement, flags), where, summary: summarise(text), noCache: false };
}

/** Refuses, with its line, whatever is wrong regardless of arguments and base images. */
export function parseDockerfile(dockerfile: string): Instruction[] {
  return readStatements(dockerfile).map((each) => at(each.where, () => parseStatement(each)));
}
