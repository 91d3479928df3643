import type { BlockExport } from '@offshoot/block-client';
import type { Host } from '../machine/host';
import type { MemoryLease, MemoryStack } from '../storage/memory-exports';

type Parts = Pick<Host, 'blockd' | 'memoryExports'>;

/** The memory export that some machines are built on. It stays open until its last user lets go. */
export class Bank {
  private users = 1;
  private lease: Promise<MemoryLease | undefined> | undefined;

  private constructor(
    private readonly parts: Parts,
    readonly served: BlockExport,
  ) {}

  static async vacant(parts: Parts, memoryMib: number): Promise<Bank> {
    return new Bank(parts, await parts.blockd.openVacant('memory', memoryMib * 2 ** 20));
  }

  static async of(parts: Parts, stack: MemoryStack): Promise<Bank> {
    const lease = await parts.memoryExports.acquire(stack, false);
    return Object.assign(new Bank(parts, lease.served), { lease: Promise.resolve(lease) });
  }

  /** Makes a vacant export the one of this stack, which must have none. Its guests hear of a failure. */
  bind(stack: MemoryStack): void {
    const filling = this.parts.memoryExports.acquire(stack, false, { vacant: this.served });
    this.lease = filling.catch(() => undefined);
  }

  hold(): this {
    this.users++;
    return this;
  }

  async release(): Promise<void> {
    if (--this.users > 0) return;
    const lease = await this.lease;
    await (lease ? lease.release() : this.parts.blockd.close(this.served.id));
  }
}
