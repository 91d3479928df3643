import { useEffect, useRef, useState, type Inputs } from 'preact/hooks';
import { messageOf } from './api';

export const delay = (ms: number, signal: AbortSignal) =>
  new Promise<void>((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener('abort', end);
      resolve();
    };
    const timer = setTimeout(end, signal.aborted ? 0 : ms);
    signal.addEventListener('abort', end);
  });

/** Runs `work` until the inputs change. Gives its failure, if it has failed. */
export function useTask(work: (signal: AbortSignal) => Promise<unknown>, inputs: Inputs) {
  const [error, setError] = useState<string>();
  useEffect(() => {
    const stop = new AbortController();
    setError(undefined);
    work(stop.signal).catch(
      (thrown: unknown) => stop.signal.aborted || setError(messageOf(thrown)),
    );
    return () => stop.abort();
  }, inputs);
  return error;
}

export interface Loaded<T> {
  value?: T;
  error?: string;
}

/** Loads a value, and with `everyMs` again and again while the tab shows. A failure keeps the last one. */
export function useLoad<T>(
  load: (signal: AbortSignal) => Promise<T>,
  inputs: Inputs,
  everyMs?: number,
): Loaded<T> {
  const [loaded, setLoaded] = useState<Loaded<T>>({});
  useTask(async (signal) => {
    setLoaded({});
    for (let isFirst = true; !signal.aborted; isFirst = false) {
      if (isFirst || !document.hidden) {
        const next = await load(signal).then(
          (value) => ({ value, error: undefined }),
          (error: unknown) => ({ error: messageOf(error) }),
        );
        if (!signal.aborted) setLoaded((before) => ({ ...before, ...next }));
      }
      if (everyMs === undefined) return;
      await delay(everyMs, signal);
    }
  }, inputs);
  return loaded;
}

/** For what a person sets off: one at a time. */
export function useAction() {
  const [state, setState] = useState<{ isBusy?: boolean; error?: string }>({});
  const isRunning = useRef(false);
  const run = (work: () => Promise<unknown>) => {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true });
    void work()
      .then(
        () => setState({}),
        (error: unknown) => setState({ error: messageOf(error) }),
      )
      .finally(() => (isRunning.current = false));
  };
  return { ...state, run };
}
