import type { BuildStep } from '@offshoot/contracts';
import { summarise, type Instruction, type InstructionBody } from './instruction';
import { at } from './refusal';
import { checkUser, parseSource } from './values';
import { parseBody } from './word';

function translate(step: BuildStep): [body: InstructionBody, detail: string] {
  switch (step.type) {
    case 'run': {
      const { command } = step;
      const user = step.user && checkUser(step.user);
      return [{ kind: 'run', command, user }, [command].flat().join(' ')];
    }
    case 'copy': {
      const { sources, destination, owner, mode, context } = step;
      for (const source of sources) parseSource(source, false);
      const body: InstructionBody = {
        kind: 'copy',
        isAdd: false,
        context,
        sources: sources.map((path) => ({ path: [path] })),
        destination: [destination],
        owner: owner === undefined ? undefined : [checkUser(owner)],
        mode: mode === undefined ? undefined : [mode.toString(8)],
        link: false,
      };
      return [body, [...sources, destination].join(' ')];
    }
    case 'env': {
      const pairs = Object.entries(step.env).map(([name, value]) => ({
        name: [name],
        value: step.expand ? parseBody(value) : [value],
      }));
      return [{ kind: 'env', pairs }, Object.keys(step.env).join(' ')];
    }
    case 'workdir':
      return [{ kind: 'workdir', value: [step.path] }, step.path];
    case 'user':
      return [{ kind: 'user', value: [checkUser(step.user)] }, step.user];
  }
}

/** A list of steps, as the instructions of the Dockerfile that would say the same. */
export function parseSteps(from: string, steps: BuildStep[]): Instruction[] {
  const summary = summarise(`FROM ${from}`);
  const instructions: Instruction[] = [
    { kind: 'from', image: [from], where: 'from', summary, noCache: false },
  ];
  let noCache = false;
  for (const [index, step] of steps.entries()) {
    const where = `step ${index + 1}`;
    const [body, detail] = at(where, () => translate(step));
    noCache ||= step.noCache;
    const summary = summarise(`${step.type.toUpperCase()} ${detail}`);
    instructions.push({ ...body, where, summary, noCache });
  }
  return instructions;
}
