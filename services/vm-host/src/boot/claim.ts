import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import { snapshotStoreCalls, type SharedBoot } from '@offshoot/contracts';
import { untilAvailable } from '@offshoot/service';
import { detached } from '@offshoot/telemetry';

const RENEW_MS = 3000;
const OUTAGE_MS = 60_000;

/** This node's right to be the one that boots an image. It is renewed until it is settled. */
export class BootClaim {
  private readonly settled = new AbortController();

  private constructor(
    private readonly bus: Bus,
    private readonly claim: { key: string; nodeId: string; damagedId?: string },
  ) {
    void detached(() => this.renew());
  }

  /** The cluster's snapshot, once any node that is making it has finished; or else the claim. */
  static async orSnapshot(bus: Bus, claim: BootClaim['claim']): Promise<BootClaim | SharedBoot> {
    return (await bus.call(snapshotStoreCalls.claimBoot, claim)) ?? new BootClaim(bus, claim);
  }

  async fulfil(boot: SharedBoot): Promise<void> {
    this.settled.abort();
    const { key, nodeId } = this.claim;
    await untilAvailable(OUTAGE_MS, () =>
      this.bus.call(snapshotStoreCalls.settleBoot, { key, nodeId, boot }),
    );
  }

  async abandon(): Promise<void> {
    this.settled.abort();
    const { key, nodeId } = this.claim;
    // Left alone, the claim expires.
    await this.bus
      .call(snapshotStoreCalls.settleBoot, { key, nodeId, boot: null })
      .catch(() => undefined);
  }

  private async renew(): Promise<void> {
    const { signal } = this.settled;
    while (await sleep(RENEW_MS, true, { signal }).catch(() => false)) {
      // Losing the claim only means that another node boots the image too.
      await this.bus.call(snapshotStoreCalls.claimBoot, this.claim).catch(() => undefined);
    }
  }
}
