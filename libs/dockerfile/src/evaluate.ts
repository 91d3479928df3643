import type { Image } from '@offshoot/contracts';
import type { Variables } from './expander';
import type { Command, CopyInstruction, Instruction, Pair } from './instruction';
import type { Origin, Plan, Stage } from './plan';
import { at, quoted, refusal } from './refusal';
import {
  absolutePath,
  checkChecksum,
  checkMode,
  checkUser,
  parsePort,
  parseSource,
  type CopySource,
} from './values';
import type { Word } from './word';

const DEFAULT_SHELL = ['/bin/sh', '-c'];
const DEFAULT_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
/** For a stage's variables, and again for the rest of its settings: an image must fit a message. */
const MAX_SETTINGS_BYTES = 128 * 1024;
const MAX_NAMES = 1000;

/** All that instructions change besides files. */
export interface Settings {
  /** What the template keeps. */
  env: Variables;
  /** What instructions see: the same, and the stage's arguments. */
  variables: Variables;
  user: string | undefined;
  cwd: string;
  config: Image['config'];
  /** The build itself has said CMD or ENTRYPOINT. */
  declaresStart: boolean;
}

export interface RunAction {
  kind: 'run';
  /** A script is the text of an executable file. */
  program: { argv: string[] } | { script: string };
  env: Record<string, string>;
  user: string | undefined;
  cwd: string;
}

export interface CopyAction {
  kind: 'copy';
  /** Null means the context. */
  from: Origin | null;
  context: string | undefined;
  sources: CopySource[];
  /** Absolute. */
  destination: string;
  /** It was written with a final slash. */
  intoFolder: boolean;
  owner: string | undefined;
  mode: string | undefined;
  unpacks: boolean;
  link: boolean;
}

/** A change to a stage's files, with nothing left to expand. */
export type Action = RunAction | CopyAction | { kind: 'mkdir'; path: string; user?: string };

export interface Step extends Pick<Instruction, 'where' | 'summary' | 'noCache'> {
  /** Null if it changes only settings. */
  action: Action | null;
}

/** The settings with which a stage starts from an image. */
export function settingsOf({ defaults, config }: Pick<Image, 'defaults' | 'config'>): Settings {
  const env = new Map(Object.entries(defaults.env));
  const variables = new Map([['PATH', DEFAULT_PATH], ...env]);
  const cwd = absolutePath('/', defaults.cwd ?? '');
  return { env, variables, user: defaults.user || undefined, cwd, config, declaresStart: false };
}

/** Docker's rule for what a container runs, if the build had a say in it. */
export function startOf({ config, declaresStart }: Settings): string[] | null {
  const argv = [...(config.entrypoint ?? []), ...(config.cmd ?? [])];
  return declaresStart && argv.length > 0 ? argv : null;
}

function checkName(name: string): string {
  // A JSON record would drop `__proto__` without a word.
  if (name !== '' && name !== '__proto__' && !name.includes('=')) return name;
  throw refusal(`${quoted(name)} cannot be a name`);
}

class Evaluation {
  private saidCmd = false;

  constructor(
    private readonly plan: Plan,
    private readonly stage: Stage,
    public settings: Settings,
  ) {}

  apply(instruction: Instruction): Action | null {
    const { env, variables, user, cwd, config } = this.settings;
    switch (instruction.kind) {
      case 'from':
        return null;
      case 'arg':
        return this.declare(instruction.args);
      case 'env': {
        const pairs = this.expandPairs(instruction.pairs);
        const changed = (map: Variables) => new Map([...map, ...pairs]);
        return this.set({ env: changed(env), variables: changed(variables) });
      }
      case 'label': {
        const labels = Object.fromEntries(this.expandPairs(instruction.pairs));
        return this.configure({ labels: { ...config.labels, ...labels } });
      }
      case 'expose': {
        const ports = instruction.ports.flatMap((word) => this.expand(word).match(/\S+/g) ?? []);
        return this.configure({ ports: [...new Set([...config.ports, ...ports.map(parsePort)])] });
      }
      case 'user':
        return this.set({ user: this.optional(instruction.value, checkUser) });
      case 'workdir': {
        const path = absolutePath(cwd, this.expand(instruction.value));
        this.set({ cwd: path });
        return path === '/' ? null : { kind: 'mkdir', path, user };
      }
      case 'shell':
        return this.configure({ shell: instruction.argv });
      case 'cmd':
        this.saidCmd = true;
        this.set({ declaresStart: true });
        return this.configure({ cmd: this.argvOf(instruction.command) });
      case 'entrypoint': {
        const argv = this.argvOf(instruction.command);
        this.set({ declaresStart: true });
        // `[""]` is the usual way to clear it. An inherited CMD was meant for another program.
        const entrypoint = argv.join('') === '' ? null : argv;
        return this.configure({ entrypoint, cmd: this.saidCmd ? config.cmd : null });
      }
      case 'run':
        return this.run({ argv: this.argvOf(instruction.command) }, instruction.user ?? user);
      case 'script':
        return this.run({ script: instruction.text }, user);
      case 'copy':
        return this.copy(instruction, this.stage.origins.get(instruction) ?? null);
    }
  }

  checkSize(): void {
    const { env, variables, config } = this.settings;
    if (
      Math.max(variables.size, Object.keys(config.labels).length, config.ports.length) > MAX_NAMES
    ) {
      throw refusal(`a stage has at most ${MAX_NAMES} variables, as many labels and as many ports`);
    }
    const bytesOf = (part: object) => Buffer.byteLength(JSON.stringify(part));
    if (Math.max(...[[...env], [...variables], config].map(bytesOf)) > MAX_SETTINGS_BYTES) {
      throw refusal(
        `variables hold ${MAX_SETTINGS_BYTES / 1024} KiB at most, as do other settings`,
      );
    }
  }

  /** Each argument's default sees the ones before it. */
  private declare(declared: { name: string; value?: Word }[]): null {
    const { args, globals, expander } = this.plan;
    const variables = new Map(this.settings.variables);
    for (const { name, value: fallback } of declared) {
      const value =
        args.get(name) ?? (fallback ? expander.expand(fallback, variables) : globals.get(name));
      if (value !== undefined) variables.set(checkName(name), value);
    }
    return this.set({ variables });
  }

  private run(program: RunAction['program'], user: string | undefined): RunAction {
    const { variables, cwd } = this.settings;
    return { kind: 'run', program, env: Object.fromEntries(variables), user, cwd };
  }

  private copy(instruction: CopyInstruction, from: Origin | null): CopyAction {
    const { isAdd, context, link } = instruction;
    const checksum = instruction.checksum && checkChecksum(this.expand(instruction.checksum));
    const sources = instruction.sources.map((source): CopySource =>
      'path' in source
        ? parseSource(this.expand(source.path), isAdd, checksum)
        : { kind: 'text', name: source.name, text: this.expand(source.text) },
    );
    const written = this.expand(instruction.destination);
    return {
      kind: 'copy',
      from,
      context,
      sources,
      destination: absolutePath(this.settings.cwd, written),
      intoFolder: /(^|\/)\.{0,2}$/.test(written),
      // A lone number is the group too.
      owner: this.optional(instruction.owner, checkUser)?.replace(/^\d+$/, '$&:$&'),
      mode: this.optional(instruction.mode, checkMode),
      unpacks: isAdd,
      link,
    };
  }

  private argvOf(command: Command): string[] {
    const shell = this.settings.config.shell ?? DEFAULT_SHELL;
    return typeof command === 'string' ? [...shell, command] : command;
  }

  /** All of one instruction's pairs see the values from before it. */
  private expandPairs(pairs: Pair[]): [string, string][] {
    return pairs.map(({ name, value }) => [checkName(this.expand(name)), this.expand(value)]);
  }

  /** A word that expands to nothing counts as not given. */
  private optional(word: Word | undefined, check: (text: string) => string): string | undefined {
    const text = word && this.expand(word);
    return text ? check(text) : undefined;
  }

  private expand(word: Word): string {
    return this.plan.expander.expand(word, this.settings.variables);
  }

  private configure(change: Partial<Image['config']>): null {
    return this.set({ config: { ...this.settings.config, ...change } });
  }

  private set(change: Partial<Settings>): null {
    this.settings = { ...this.settings, ...change };
    return null;
  }
}

/** Expands a stage's instructions, given the settings of its base. It reads no file. */
export function evaluateStage(plan: Plan, stage: Stage, base: Settings) {
  const evaluation = new Evaluation(plan, stage, base);
  const steps = stage.instructions.map((instruction): Step => {
    const { where, summary, noCache } = instruction;
    return at(where, () => {
      const action = evaluation.apply(instruction);
      if (action === null) evaluation.checkSize();
      return { where, summary, noCache, action };
    });
  });
  return { steps, settings: evaluation.settings };
}
