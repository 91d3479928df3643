import type { AssemblyWatcher } from '@offshoot/recipes';
import type { Task, Watcher } from '../progress';

/** Shows each step of an assembly as a task. */
export class Steps implements AssemblyWatcher {
  readonly signal: AbortSignal;
  private last: Task | undefined;

  constructor(private readonly watcher: Watcher) {
    this.signal = watcher.signal;
  }

  step(label: string, doneBytes = 0, totalBytes?: number): void {
    if (this.last?.id !== label) this.end();
    this.last = { id: label, label, doneBytes, totalBytes: totalBytes ?? null, state: 'running' };
    this.watcher.task(this.last);
  }

  end(): void {
    if (this.last) this.watcher.task({ ...this.last, state: 'done' });
  }
}
