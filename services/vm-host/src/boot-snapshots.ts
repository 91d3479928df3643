import type { Assets } from '@offshoot/assets';
import { randomId, type Image, type Shape } from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { inSpan } from '@offshoot/telemetry';
import type { Catalogue } from './catalogue';
import { capture } from './machine/capture';
import { newIdentity } from './machine/identity';
import { Machine, type Host, type Launch } from './machine/machine';
import type { ImageLayers } from './storage/image-layers';
import { sha256, type Snapshots } from './storage/snapshots';

const WARM_UP_MS = 60_000;
/** Sizes and versions of one image that stay booted. Older ones boot again when asked for. */
const KEPT_PER_IMAGE = 8;

export interface BootParts {
  host: Host;
  assets: Assets;
  imageLayers: ImageLayers;
  snapshots: Snapshots;
  catalogue: Catalogue;
}

/** Boots each image once for each size of guest, so that every create is a restore. */
export class BootSnapshots {
  private readonly boots = new KeyedQueue();
  private readonly idsByKey = new Map<string, string>();

  constructor(private readonly parts: BootParts) {
    for (const { id, origin } of parts.snapshots.all()) {
      if (origin.kind === 'boot') this.idsByKey.set(origin.key, id);
    }
  }

  /** The id of the image's boot snapshot, which is made now if need be. */
  obtain(image: Image, shape: Shape): Promise<string> {
    const { host, assets, snapshots } = this.parts;
    const layers = image.layers.map(({ data }) => data.digest);
    const guest = [assets.kernel.version, assets.initramfs.digest];
    const key = sha256(JSON.stringify([{ ...image, layers }, shape, guest, host.vmm]));
    return this.boots.run(key, async () => {
      const known = this.idsByKey.get(key);
      if (known !== undefined && snapshots.find(known)) return known;
      const id = await inSpan('boot image', () => this.boot(image, shape, key));
      this.idsByKey.set(key, id);
      this.prune(image.name).catch((err: unknown) => host.log.warn({ err }, 'old boots remain'));
      return id;
    });
  }

  private async boot(image: Image, shape: Shape, key: string): Promise<string> {
    const { host, assets, imageLayers, snapshots, catalogue } = this.parts;
    const { name, diskBytes, defaults } = image;
    const files = { kernelPath: assets.kernel.path, initramfsPath: assets.initramfs.path };
    const launch: Launch = (vm, served) =>
      inSpan('boot guest', () => vm.boot({ shape, ...files, ...served }));
    const spec = { shape, diskBytes, defaults, kernel: assets.kernel.version };
    const machine = await imageLayers.use(image, (disk) =>
      Machine.start(
        host,
        { ...spec, disk, memory: [], parentId: null, fromTemplate: false },
        launch,
        newIdentity('template', defaults),
      ),
    );
    try {
      await inSpan('warm up', () => this.warmUp(machine, image));
      const id = randomId();
      await capture(machine, {
        id,
        origin: { kind: 'boot', image: name, key },
        final: true,
        async keep(snapshot) {
          await snapshots.keep(snapshot);
          // The snapshot is of use already, and the catalogue hears of it when it can.
          await catalogue.enter(snapshot.manifest).catch(() => undefined);
        },
      });
      return id;
    } finally {
      await machine.destroy();
    }
  }

  private async warmUp({ guest, host }: Machine, image: Image): Promise<void> {
    const timeoutMs = Math.round(WARM_UP_MS * host.timeoutScale);
    for (const argv of image.warmUp) {
      const command = { id: randomId(), argv, stdin: 'closed', timeoutMs, maxBytes: 0 } as const;
      await guest.call('command.start', { ...command, waitMs: 2 * timeoutMs });
    }
    // Or every clone would write the same dirty pages to a disk layer of its own.
    await guest.call('sync', {}, { deadlineMs: timeoutMs });
  }

  private async prune(image: string): Promise<void> {
    const boots = this.parts.snapshots
      .all()
      .filter(({ origin }) => origin.kind === 'boot' && origin.image === image)
      .sort((a, b) => b.createdAt.localeCompare(a.createdAt));
    for (const { id } of boots.slice(KEPT_PER_IMAGE)) await this.parts.catalogue.discard(id);
  }
}
