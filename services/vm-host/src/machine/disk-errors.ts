import type { Blockd } from '@offshoot/block-client';
import { OffshootError } from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';

const COMMANDS_KEPT = 1024;

/** Reads and writes that the node failed. A program that tripped over one is not to blame. */
export class DiskErrors {
  private seen = 0;
  private seenAtStart: LRUCache<string, number> | undefined;

  constructor(
    private readonly blockd: Pick<Blockd, 'stats'>,
    private readonly exportIds: string[],
    private readonly fetchFault: () => OffshootError | undefined,
  ) {}

  /** Excuses a command from the errors that are known so far. It asks blockd nothing. */
  commandStarts(id: string): void {
    if (this.seen === 0) return;
    this.seenAtStart ??= new LRUCache({ max: COMMANDS_KEPT });
    if (!this.seenAtStart.has(id)) this.seenAtStart.set(id, this.seen);
  }

  /** The platform's fault, if there has been one: at all, or that this command may have met. */
  async find(commandId = ''): Promise<OffshootError | undefined> {
    const stats = await Promise.all(this.exportIds.map((id) => this.blockd.stats(id)));
    const sum = (field: 'errors' | 'corruptReads' | 'failedWrites') =>
      stats.reduce((total, { exports }) => total + (exports[0]?.[field] ?? 0), 0);
    const [errors, corruptReads, failedWrites] = [
      sum('errors'),
      sum('corruptReads'),
      sum('failedWrites'),
    ];
    this.seen = Math.max(this.seen, errors);
    if (errors <= (this.seenAtStart?.get(commandId) ?? 0)) return undefined;
    if (corruptReads > 0)
      return new OffshootError('corrupt', "a layer of the guest's disk is damaged");
    const refused = failedWrites > 0 && "the node's disk refused the guest's writes";
    return (
      this.fetchFault() ??
      new OffshootError(
        refused ? 'no_space' : 'unavailable',
        refused || "the node could not read the guest's disk",
      )
    );
  }

  async requireNone(): Promise<void> {
    const fault = await this.find().catch(
      (cause: unknown) =>
        new OffshootError('unavailable', "the guest's disk has been closed", { cause }),
    );
    if (fault) throw fault;
  }
}
