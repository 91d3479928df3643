import { sharedBoot, type SharedBoot } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { KeyedQueue } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { Records } from './records';

interface Claim {
  nodeId: string;
  expiry: NodeJS.Timeout;
  ended: Promise<void>;
  end(): void;
}

interface Claimant {
  key: string;
  nodeId: string;
}

/**
 * The cluster's boot snapshots, and which node is making each that is missing. Claims only save
 * work: if one is forgotten, two nodes boot the same image, and the later snapshot stays.
 */
export class Boots {
  private readonly records: Records<typeof sharedBoot>;
  private readonly claims = new Map<string, Claim>();
  private readonly turns = new KeyedQueue();

  constructor(
    store: ObjectStore,
    log: Pick<Logger, 'error'>,
    private readonly claimMs: number,
  ) {
    this.records = new Records(store, 'boots', sharedBoot, log);
  }

  /** Null if the caller is to boot it. */
  async claim({ key, nodeId }: Claimant, damagedId?: string): Promise<SharedBoot | null> {
    for (;;) {
      const found = await this.turns.run(key, async () => {
        const claim = this.claims.get(key);
        if (claim?.nodeId === nodeId) claim.expiry.refresh();
        if (claim) return claim.nodeId === nodeId ? null : claim;
        const boot = await this.records.get(key);
        if (boot && boot.manifest.id !== damagedId) return boot;
        this.grant({ key, nodeId });
        return null;
      });
      if (found === null || 'manifest' in found) return found;
      await found.ended;
    }
  }

  settle({ key, nodeId }: Claimant, boot: SharedBoot | null): Promise<void> {
    return this.turns.run(key, async () => {
      if (boot) await this.records.put(key, boot);
      const claim = this.claims.get(key);
      if (boot || claim?.nodeId === nodeId) claim?.end();
    });
  }

  private grant({ key, nodeId }: Claimant): void {
    let wake: () => void;
    const ended = new Promise<void>((resolve) => (wake = resolve));
    const end = () => {
      clearTimeout(expiry);
      this.claims.delete(key);
      wake();
    };
    const expiry = setTimeout(end, this.claimMs).unref();
    this.claims.set(key, { nodeId, expiry, ended, end });
  }
}
