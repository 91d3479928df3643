import type { VmExit } from './driver';

/** Settles as `work` does, unless the VMM ends or the time runs out first. */
export class VmWatch {
  private exit: VmExit | undefined;
  private readonly waiting = new Set<(exit: VmExit) => void>();

  constructor(
    exited: Promise<VmExit>,
    private readonly timeoutMs: number,
  ) {
    void exited.then((exit) => {
      this.exit = exit;
      for (const fail of this.waiting) fail(exit);
    });
  }

  during<T>(step: string, work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const settle = (finish: () => void) => {
        clearTimeout(timer);
        this.waiting.delete(fail);
        finish();
      };
      const fail = ({ cause }: VmExit) => settle(() => reject(new Error(`${step}: ${cause}`)));
      const timer = setTimeout(fail, this.timeoutMs, { cause: `no end in ${this.timeoutMs} ms` });
      work.then(
        (value) => settle(() => resolve(value)),
        (error: Error) => settle(() => reject(error)),
      );
      if (this.exit) fail(this.exit);
      else this.waiting.add(fail);
    });
  }
}
