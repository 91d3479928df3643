import { Interrupted } from './exit-codes';
import { note } from './output';

const ENDING = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT'] as const;
export type EndingSignal = (typeof ENDING)[number];

/** Under npx one Ctrl-C arrives twice: from the terminal, and passed on by npm. */
const ECHO_MS = 150;

/** Takes the signals that would end this program, until the returned function is called. */
export function onEndingSignals(handle: (signal: EndingSignal) => void): () => void {
  let last: { signal: EndingSignal; at: number } | undefined;
  const listener = (signal: EndingSignal) => {
    if (last?.signal === signal && performance.now() - last.at < ECHO_MS) return;
    last = { signal, at: performance.now() };
    handle(signal);
  };
  for (const signal of ENDING) process.on(signal, listener);
  return () => ENDING.forEach((signal) => process.off(signal, listener));
}

/** Aborts with `Interrupted` at the first such signal, so that work can clear up after itself. */
export function interruption(): AbortSignal {
  const stop = new AbortController();
  onEndingSignals((signal) => stop.abort(new Interrupted(signal)));
  return stop.signal;
}

/**
 * Runs `make`, and `undo` on its result if a signal came meanwhile: nobody would learn of what it made.
 * A second signal stops the wait.
 */
export async function unlessInterrupted<T>(
  make: (signal: AbortSignal) => Promise<T>,
  undo: (made: T, signal: AbortSignal) => Promise<unknown>,
): Promise<T> {
  const impatience = new AbortController();
  let interrupted: Interrupted | undefined;
  const release = onEndingSignals((name) => {
    if (interrupted) return impatience.abort(interrupted);
    interrupted = new Interrupted(name);
    note('waiting to delete what is being started; Ctrl-C again leaves it');
  });
  try {
    const made = await make(impatience.signal);
    if (!interrupted) return made;
    await undo(made, impatience.signal);
    throw interrupted;
  } finally {
    release();
  }
}
