import type { BlobRef } from '@offshoot/contracts';

/** One piece of a job that can be shown as a bar, such as a layer. */
export interface Task {
  /** Stays the same as the task goes on. */
  id: string;
  label: string;
  doneBytes: number;
  /** Null if it is not known. */
  totalBytes: number | null;
  state: 'waiting' | 'running' | 'done' | 'cached';
}

/** How long work reports to whoever waits for it. Calls are cheap, and never throw. */
export interface Watcher {
  /** One line of the platform's own. */
  log(line: string): void;
  /** Text that a command in a guest wrote, in pieces of any size. */
  output(text: string): void;
  task(task: Task): void;
  signal: AbortSignal;
}

/** What an import or a build works with. */
export interface Progress extends Watcher {
  /** Retains these blobs from now until the work has ended. */
  keep(blobs: BlobRef[]): Promise<void>;
}

/** For work that nobody watches or cancels. */
export const unwatched: Watcher = {
  log: () => undefined,
  output: () => undefined,
  task: () => undefined,
  signal: new AbortController().signal,
};

/** Shows a boot as a task. `boot` gives false if the image had its snapshot already. */
export async function showBoot(watcher: Watcher, boot: () => Promise<boolean>): Promise<boolean> {
  const task = { id: 'boot', label: 'boot', doneBytes: 0, totalBytes: null };
  watcher.task({ ...task, state: 'running' });
  const booted = await boot();
  watcher.task({ ...task, state: booted ? 'done' : 'cached' });
  return booted;
}
