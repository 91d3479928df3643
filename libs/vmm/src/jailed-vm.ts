import type { VmExit } from './driver';
import type { Jail } from './jail';
import type { JailRoot } from './jail-root';

export const MAX_DEVICE_STATE_BYTES = 4 << 20;

/** The part of a `Vm` that its jail carries out, whichever VMM runs there. */
export abstract class JailedVm {
  readonly id: string;
  readonly exited: Promise<VmExit>;

  protected constructor(
    readonly pid: number,
    private readonly jail: Jail,
    private readonly files: JailRoot,
  ) {
    this.id = jail.id;
    this.exited = jail.exited;
  }

  limitCpu(percent: number | null): Promise<void> {
    return this.jail.limitCpu(percent);
  }

  halt(): void {
    this.jail.halt();
  }

  thaw(): void {
    this.jail.thaw();
  }

  destroy(): Promise<void> {
    return this.jail.destroy().finally(() => this.files.close());
  }
}
