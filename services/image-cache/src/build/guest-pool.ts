import { hasCode, schedulerCalls, type BlobRef, type Shape } from '@offshoot/contracts';
import { untilAvailable, untilAborted } from '@offshoot/service';
import { BLANK_IMAGE, identityOf, withLayers, type Disk } from './disk';
import { BuildGuest, type GuestParts } from './guest';

/** The stage in hand, and two that it may copy from. */
const MAX_GUESTS = 3;
const SCHEDULER_PATIENCE_MS = 15_000;

const keyOf = (disk: Disk) => JSON.stringify(identityOf(disk));

/**
 * One build's guests, by what their disks hold. So a guest serves a stage's next step, a stage that
 * starts from it, and a COPY from it alike, and closing one loses nothing but a boot.
 */
export class GuestPool {
  /** Least recently used first. */
  private readonly guests = new Map<BuildGuest, string>();

  constructor(
    private readonly parts: GuestParts,
    private readonly shape: Shape,
    private readonly signal: AbortSignal,
    private readonly say: (line: string) => void,
  ) {}

  /** A guest with this disk. It may be closed by the next call. */
  async obtain(disk: Disk): Promise<BuildGuest> {
    const [guest] = [...this.guests].find(([, key]) => key === keyOf(disk)) ?? [];
    if (guest) {
      this.guests.delete(guest);
      this.guests.set(guest, keyOf(disk));
      return guest;
    }
    await this.trimTo(MAX_GUESTS - 1);
    try {
      return await this.boot(disk);
    } catch (error) {
      // The guest that failed is among them.
      if (!hasCode(error, 'no_capacity') || this.guests.size <= 1) throw error;
      await this.close();
      return this.boot(disk);
    }
  }

  /** Ends a step in a guest that had `disk`, and returns the layers that it added. */
  async commit(guest: BuildGuest, disk: Disk): Promise<BlobRef[]> {
    const added = await guest.commit();
    this.guests.set(guest, keyOf(withLayers(disk, added)));
    return added;
  }

  close(): Promise<void> {
    return this.trimTo(0);
  }

  private async boot(disk: Disk): Promise<BuildGuest> {
    const pick = () => untilAborted(this.parts.bus.call(schedulerCalls.pickNode, {}), this.signal);
    const node = await untilAvailable(SCHEDULER_PATIENCE_MS, pick);
    this.say(`booting a guest on ${node.nodeId}`);
    const guest = new BuildGuest(this.parts, node, this.signal);
    this.guests.set(guest, keyOf(disk));
    const image = { ...BLANK_IMAGE, layers: disk.layers, diskBytes: disk.filesystemBytes };
    await guest.boot({ image, shape: this.shape, diskBytes: disk.sizeBytes });
    return guest;
  }

  private async trimTo(count: number): Promise<void> {
    const oldest = [...this.guests.keys()].slice(0, Math.max(0, this.guests.size - count));
    for (const guest of oldest) this.guests.delete(guest);
    await Promise.all(oldest.map((guest) => guest.close()));
  }
}
