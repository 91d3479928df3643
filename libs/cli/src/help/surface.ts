import { makeProgram } from '../program';
import { allCommands, pathOf } from './examples';

/** Each command, and each of its flags and their choices, as words. */
export const commandSurface = (): string[] =>
  allCommands(makeProgram().program).flatMap((command) => {
    const flags = command.options.flatMap(({ long, short, argChoices = [] }) => [
      ...[long, short].filter((flag) => flag !== undefined),
      ...argChoices.map((choice) => `${long} ${choice}`),
    ]);
    return ['', ...flags].map((flag) => `${pathOf(command)} ${flag}`.trim());
  });

/** Parses a command line as the CLI does, runs nothing, and names the command. A bad line throws. */
export async function commandRunBy(words: string[]): Promise<string> {
  const { program } = makeProgram();
  const ran: string[] = [];
  for (const command of allCommands(program).filter((it) => it.commands.length === 0)) {
    command.action(() => void ran.push(pathOf(command)));
  }
  await program.parseAsync(words, { from: 'user' });
  if (ran[0] === undefined) throw new Error('it names no command');
  return ran[0];
}
