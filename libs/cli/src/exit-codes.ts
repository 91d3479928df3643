import { constants } from 'node:os';
import type { CommandExit } from '@offshoot/sdk';

export const EXIT_FAILURE = 1;
export const EXIT_TIMEOUT = 124;
/** For commands that pass a guest command's code through, where 1 would be mistaken for that. */
export const EXIT_PLATFORM = 125;
const EXIT_SIGNAL_BASE = 128;

/** As a shell reports it. The guest calls a real-time signal `SIG34` and so on. */
export function signalExitCode(signal: string): number {
  const known = new Map(Object.entries(constants.signals));
  const number = known.get(signal) ?? Number(/^SIG([1-6]\d)$/.exec(signal)?.[1]);
  return Number.isNaN(number) ? EXIT_PLATFORM : EXIT_SIGNAL_BASE + number;
}

/** The code for a command's end, with a message where the code alone could mislead. */
export function describeExit(exit: CommandExit): { code: number; message?: string } {
  switch (exit.outcome) {
    case 'exited':
      return { code: exit.exitCode ?? EXIT_PLATFORM };
    case 'signalled':
      return { code: signalExitCode(exit.signal ?? '') };
    case 'timeout':
      return { code: EXIT_TIMEOUT, message: 'the command timed out, and was killed' };
    case 'out_of_memory':
      return { code: signalExitCode('SIGKILL'), message: 'the command ran out of memory' };
  }
}

/** A signal ended this program's work. It exits as if the signal had killed it. */
export class Interrupted extends Error {
  constructor(readonly signal: NodeJS.Signals) {
    super(`interrupted by ${signal}`);
  }
}
