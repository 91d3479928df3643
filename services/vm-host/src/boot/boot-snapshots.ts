import { setMaxListeners } from 'node:events';
import { availableParallelism } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Assets } from '@offshoot/assets';
import type { BlobCache } from '@offshoot/blob-cache';
import type { Bus } from '@offshoot/bus';
import { layersOf, snapshotStoreCalls, type Bootable, type SharedBoot } from '@offshoot/contracts';
import { InFlight, untilAborted } from '@offshoot/service';
import { detached, inSpan, type Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import pLimit from 'p-limit';
import { isDamage, stopping } from '../failures';
import type { Host } from '../machine/host';
import { withCacheCounts } from '../storage/cache-counts';
import { sha256, unpacked, type Snapshot } from '../storage/device-state';
import { throttle } from '../throttle';
import { BootClaim } from './claim';
import type { Errands } from './errands';
import { firstBoot, onceWarm, type FirstBoot } from './first-boot';
import { share, type ShareParts } from './share';

/** Records of shared snapshots that stay in memory. Their layers are the cache's affair. */
const SHARED_KEPT = 512;
/** A record that no guest has used for this long is looked up again: it may have been collected. */
const SHARED_TRUSTED_MS = 5 * 60_000;
/** Snapshots that could not be shared, and so take up this node's disk. */
const UNSHARED_KEPT = 4;
const UNPACKED_KEPT = 32;
/** The cache is unlikely to lose in this time what it was just asked for. */
const PREFETCH_EVERY_MS = 10_000;
const PARALLEL_SHARES = 2;
/** No boot begins while this many snapshots wait on this node's disk to be shared. */
const MAX_SHARING = 8;
const BOOT_HOLD_MS = 30_000;

export type OwnedBootable = Bootable & { project: string };

export interface BootParts extends ShareParts {
  host: Host;
  bus: Bus;
  assets: Assets;
  cache: BlobCache;
  errands: Errands;
  log: Logger;
}

/** A snapshot that only this node has. It holds its layers until it is shared or dropped. */
interface Local extends FirstBoot {
  /** Unset after a failure. */
  sharing?: Promise<void>;
}

/** Boots each image once for each size of guest and kind of node, so that every create is a restore. */
export class BootSnapshots {
  private readonly shared = new LRUCache<string, SharedBoot>({
    max: SHARED_KEPT,
    ttl: SHARED_TRUSTED_MS,
    updateAgeOnGet: true,
    updateAgeOnHas: true,
  });
  private readonly used = new LRUCache<SharedBoot, { snapshot: Snapshot; prefetchedMs: number }>({
    max: UNPACKED_KEPT,
  });
  private readonly local = new Map<string, Local>();
  private readonly lookups = new InFlight<void>();
  private readonly limit = pLimit(PARALLEL_SHARES);
  private readonly booting = throttle(Math.max(2, availableParallelism()), BOOT_HOLD_MS);
  private readonly stopped = new AbortController();

  constructor(private readonly parts: BootParts) {
    // Every create that waits for a boot listens.
    setMaxListeners(0, this.stopped.signal);
  }

  /** Runs `work` on the snapshot, which is made now if need be, and anew if it proves damaged. */
  async use<T>(bootable: OwnedBootable, work: (snapshot: Snapshot) => Promise<T>): Promise<T> {
    const key = this.keyOf(bootable);
    await this.obtain(key, bootable);
    const damagedId = this.local.has(key) ? undefined : this.shared.get(key)?.manifest.id;
    try {
      return await this.withSnapshot(key, work);
    } catch (error) {
      if (!isDamage(error) || damagedId === undefined) throw error;
      this.parts.log.warn({ err: error, key }, 'a boot snapshot is damaged, and is made anew');
      if (this.shared.get(key)?.manifest.id === damagedId) this.shared.delete(key);
      await this.obtain(key, bootable, { damagedId });
      return this.withSnapshot(key, work);
    }
  }

  /** Returns once every node of this kind can restore it. */
  async prepare(bootable: OwnedBootable): Promise<{ booted: boolean; output: string }> {
    const key = this.keyOf(bootable);
    await this.obtain(key, bootable, { unhurried: true });
    const local = this.local.get(key);
    if (!local) return { booted: false, output: '' };
    await untilAborted(local.sharing ?? this.retry(key, local), this.stopped.signal);
    return { booted: true, output: local.output };
  }

  /** The shared snapshot with this key, if there is one. Boots nothing. */
  async find(key: string): Promise<SharedBoot | null> {
    const known = this.shared.peek(key);
    if (known) return known;
    const boot = await this.parts.bus.call(snapshotStoreCalls.findBoot, { key });
    if (boot && !this.local.has(key)) this.adopt(key, boot);
    return boot;
  }

  /** Fails whoever waits for a boot, here or on another node, so that a stop waits for none. */
  stop(): void {
    this.stopped.abort(stopping());
  }

  /** Gives snapshots that are being shared some time to finish, so that they outlive this process. */
  async drain(graceMs: number): Promise<void> {
    const timeUp = sleep(graceMs, undefined, { ref: false });
    await Promise.race([Promise.allSettled(this.sharing()), timeUp]);
  }

  private sharing(): Promise<void>[] {
    return [...this.local.values()].flatMap((each) => each.sharing ?? []);
  }

  private keyOf({ image, shape, diskBytes, project }: OwnedBootable): string {
    const { host, assets } = this.parts;
    const { layers, defaults, warmUp, start, ready } = image;
    const guest = [assets.kernel.version, assets.initramfs.digest, host.vmm];
    // What a server makes as it starts, such as its keys, is for its own project's guests alone.
    const owner = (start ?? ready) && project;
    return sha256(
      JSON.stringify([layers, defaults, warmUp, start, ready, shape, diskBytes, guest, owner]),
    );
  }

  private async obtain(
    key: string,
    bootable: Bootable,
    options: { damagedId?: string; unhurried?: boolean } = {},
  ): Promise<void> {
    if (this.local.has(key) || this.shared.has(key)) return;
    const lookup = this.lookups.share(key, () => this.findOrBoot(key, bootable, options));
    await untilAborted(lookup, this.stopped.signal);
  }

  private async findOrBoot(
    key: string,
    bootable: Bootable,
    { damagedId, unhurried = false }: { damagedId?: string; unhurried?: boolean },
  ): Promise<void> {
    const { host, bus, cache, errands } = this.parts;
    const found = await BootClaim.orSnapshot(bus, { key, nodeId: host.nodeId, damagedId });
    if (!(found instanceof BootClaim)) return this.adopt(key, found);
    try {
      const local: Local = await this.booting(async () => {
        while (this.sharing().length >= MAX_SHARING) {
          // A failure is logged where it happens, and frees a place as well.
          await Promise.race(this.sharing()).catch(() => undefined);
        }
        const boot = () => firstBoot(errands, bootable, { key, unhurried });
        return inSpan('boot image', () => withCacheCounts(cache, bootable.image, boot));
      });
      this.local.set(key, local);
      void this.startSharing(key, local, Promise.resolve(found));
    } catch (error) {
      await found.abandon();
      throw error;
    }
  }

  private async withSnapshot<T>(key: string, work: (snapshot: Snapshot) => Promise<T>): Promise<T> {
    const { host, cache } = this.parts;
    const local = this.local.get(key);
    const boot = this.shared.get(key);
    if (boot) {
      const used = this.used.get(boot) ?? { snapshot: unpacked(boot), prefetchedMs: -Infinity };
      this.used.set(boot, used);
      return host.layers.whileHeld(layersOf(boot.manifest), () =>
        withCacheCounts(cache, boot.manifest, () => {
          if (boot.startup && performance.now() - used.prefetchedMs > PREFETCH_EVERY_MS) {
            used.prefetchedMs = performance.now();
            void cache.prefetch(boot.startup.pack);
          }
          return work(used.snapshot);
        }),
      );
    }
    if (!local) throw new Error(`boot snapshot ${key} went before its first use`);
    if (!local.sharing) void this.retry(key, local);
    return host.layers.whileHeld(layersOf(local.manifest), () => work(local));
  }

  private adopt(key: string, boot: SharedBoot): void {
    const { workingSets } = this.parts.host.memoryExports;
    this.shared.set(key, boot);
    if (boot.startup) workingSets.adopt(boot.manifest.memory, boot.startup.memory);
  }

  private retry(key: string, local: Local): Promise<void> {
    const { host, bus } = this.parts;
    return this.startSharing(key, local, BootClaim.orSnapshot(bus, { key, nodeId: host.nodeId }));
  }

  private startSharing(key: string, local: Local, claiming: Promise<BootClaim | SharedBoot>) {
    const sharing = detached(async () => {
      const found = await claiming;
      this.adopt(key, found instanceof BootClaim ? await this.fulfil(found, local) : found);
      await this.drop(key, local);
    });
    sharing.catch((err: unknown) => {
      this.parts.log.warn({ err, key }, 'a boot snapshot was not shared');
      local.sharing = undefined;
      const unshared = [...this.local].filter(([, each]) => !each.sharing);
      for (const entry of unshared.slice(0, -UNSHARED_KEPT)) void this.drop(...entry);
    });
    return (local.sharing = sharing);
  }

  private async fulfil(claim: BootClaim, local: Local): Promise<SharedBoot> {
    try {
      const { parts } = this;
      const shared = await inSpan('share boot', () =>
        onceWarm(parts.trials, local, (snapshot) => this.limit(() => share(parts, snapshot))),
      );
      const boot = { ...shared, imageTop: local.imageTop };
      await claim.fulfil(boot);
      return boot;
    } catch (error) {
      await claim.abandon();
      throw error;
    }
  }

  /** Guests that came from it keep the layers that they need. */
  private async drop(key: string, { manifest }: Local): Promise<void> {
    const { host, log } = this.parts;
    this.local.delete(key);
    host.layers.release(layersOf(manifest));
    await host.memoryExports
      .forget(manifest)
      .catch((err: unknown) => log.warn({ err }, 'an export stays open'));
  }
}
