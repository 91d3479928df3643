import { taggedName } from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';
import { Expander, type Variables } from './expander';
import type { Instruction } from './instruction';
import { at, quoted, refusal } from './refusal';

const PLATFORM = /^(linux\/)?(amd64|x86_64)(\/v1)?$|^linux$/i;

type From = Extract<Instruction, { kind: 'from' }>;

/** A filesystem that a stage starts from or copies from. */
export type Origin =
  | { kind: 'scratch' }
  /** A template's name or an image reference. */
  | { kind: 'image'; name: string }
  | { kind: 'stage'; index: number };

export interface Stage {
  /** Its place among all the stages of the file. */
  index: number;
  from: From;
  base: Origin;
  instructions: Instruction[];
  /** What each `--from` stands for. */
  origins: Map<Instruction, Origin>;
}

export interface Plan {
  /** The stages that the target needs, in order. The target is the last. */
  stages: Stage[];
  args: Variables;
  /** The platform's arguments, and those declared before the first FROM. */
  globals: Variables;
  /** Arguments that were given, and that no ARG declares. */
  unusedArgs: string[];
  expander: Expander;
}

export interface PlanOptions {
  args?: Record<string, string>;
  target?: string;
}

function platformArgs(target: string): [string, string][] {
  const parts = { PLATFORM: 'linux/amd64', OS: 'linux', OSVERSION: '', ARCH: 'amd64', VARIANT: '' };
  const named = (side: string) =>
    Object.entries(parts).map(([part, value]): [string, string] => [side + part, value]);
  return [...named('BUILD'), ...named('TARGET'), ['TARGETSTAGE', target]];
}

function imageOrigin(name: string): Origin {
  if (name === 'scratch') return { kind: 'scratch' };
  if (name === '') throw refusal("the image's name is empty; does an ARG lack its value?");
  if (!taggedName.safeParse(name).success) parseReference(name);
  return { kind: 'image', name };
}

/** Splits at each FROM. */
function group(instructions: Instruction[]) {
  const preamble = [];
  const groups: { from: From; instructions: Instruction[] }[] = [];
  for (const instruction of instructions) {
    const current = groups.at(-1);
    if (instruction.kind === 'from') {
      groups.push({ from: instruction, instructions: [] });
    } else if (current) current.instructions.push(instruction);
    else if (instruction.kind === 'arg') preamble.push(instruction);
    else throw refusal(`${instruction.where}: only ARG may come before the first FROM`);
  }
  if (groups.length === 0) throw refusal('the Dockerfile has no FROM');
  return { preamble, groups };
}

/** Works out which stages to build, and from what. */
export function planBuild(instructions: Instruction[], options: PlanOptions): Plan {
  const { preamble, groups } = group(instructions);
  // Of stages with one name, FROM means the last before it; `--from` and the target, the last of all.
  const indexOf = (name: string, before = groups.length) =>
    groups.slice(0, before).findLastIndex(({ from }) => from.name === name.toLowerCase());
  const target = options.target === undefined ? groups.length - 1 : indexOf(options.target);
  if (target < 0) throw refusal(`target: no stage is named ${quoted(options.target ?? '')}`);

  const expander = new Expander();
  const args = new Map(Object.entries(options.args ?? {}));
  const predefined = platformArgs(groups[target]?.from.name ?? 'default');
  const globals = new Map(predefined.map(([name, value]) => [name, args.get(name) ?? value]));
  for (const { where, args: declared } of preamble) {
    for (const { name, value } of declared) {
      const given = args.get(name) ?? (value && at(where, () => expander.expand(value, globals)));
      if (given !== undefined) globals.set(name, given);
    }
  }

  function baseOf({ image, platform }: From, index: number): Origin {
    const wanted = platform && expander.expand(platform, globals);
    if (wanted !== undefined && !PLATFORM.test(wanted)) {
      throw refusal(`the platform ${quoted(wanted)} is not supported, only linux/amd64`);
    }
    const name = expander.expand(image, globals);
    const stage = indexOf(name, index);
    return stage >= 0 ? { kind: 'stage', index: stage } : imageOrigin(name);
  }

  function copiedFrom(name: string, index: number): Origin {
    const stage = /^\d+$/.test(name) ? Number(name) : indexOf(name);
    if (stage >= index) throw refusal(`--from=${quoted(name)} must name an earlier stage`);
    return stage < 0 ? imageOrigin(name) : { kind: 'stage', index: stage };
  }

  // A stage needs only earlier ones, so one pass from the target back finds them all.
  const needed = new Set([target]);
  const stages: Stage[] = [];
  for (const [index, { from, instructions }] of [...groups.entries()].reverse()) {
    if (!needed.has(index)) continue;
    const base = at(from.where, () => baseOf(from, index));
    const origins = new Map<Instruction, Origin>();
    for (const each of instructions) {
      const name = each.kind === 'copy' ? each.from : undefined;
      if (name === undefined) continue;
      const origin = at(each.where, () => copiedFrom(name, index));
      origins.set(each, origin);
    }
    for (const origin of [base, ...origins.values()]) {
      if (origin.kind === 'stage') needed.add(origin.index);
    }
    stages.unshift({ index, from, base, instructions, origins });
  }

  const declared = instructions.flatMap((each) => (each.kind === 'arg' ? each.args : []));
  const known = new Set([...globals.keys(), ...declared.map(({ name }) => name)]);
  const unusedArgs = [...args.keys()].filter((name) => !known.has(name));
  return { stages, args, globals, unusedArgs, expander };
}
