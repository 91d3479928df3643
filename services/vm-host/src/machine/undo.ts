/** Steps that release resources. They run newest first, once, and all of them despite failures. */
export class Undo {
  private readonly steps: (() => Promise<void> | void)[] = [];
  private running: Promise<void> | undefined;

  add(step: () => Promise<void> | void): void {
    this.steps.push(step);
  }

  /** Adds the release of what is still being opened. If that fails, there is nothing to release. */
  keep<T>(opening: Promise<T>, release: (opened: T) => Promise<void>): Promise<T> {
    this.add(() => opening.then(release, () => undefined));
    return opening;
  }

  run(): Promise<void> {
    return (this.running ??= (async () => {
      const failures = [];
      for (const step of this.steps.reverse()) {
        try {
          await step();
        } catch (error) {
          failures.push(error);
        }
      }
      if (failures.length > 0) throw new AggregateError(failures, 'some resources were not freed');
    })());
  }
}
