import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { layerFiles, type Blockd } from '@offshoot/block-client';
import { randomId } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';

type Layer = { id: string };

/** This node's layer files. Snapshots and guests hold them; one that nobody holds is deleted. */
export class Layers {
  private readonly holders = new Map<string, number>();
  private readonly synced = new Set<string>();
  private readonly deletions = new Map<string, Promise<unknown>>();
  private collecting = false;

  constructor(
    private readonly dir: string,
    private readonly blockd: Pick<Blockd, 'sync'>,
    private readonly log: Logger,
  ) {}

  readonly pathOf = ({ id }: Layer): string => join(this.dir, `${id}.lsmt`);

  /** Names a layer that is yet to be written. The caller holds it. */
  reserve(): Layer {
    const layer = { id: randomId() };
    this.hold([layer]);
    return layer;
  }

  hold(layers: Layer[]): void {
    for (const { id } of layers) this.holders.set(id, (this.holders.get(id) ?? 0) + 1);
  }

  release(layers: Layer[]): void {
    for (const layer of layers) {
      const remaining = (this.holders.get(layer.id) ?? 0) - 1;
      if (remaining > 0) this.holders.set(layer.id, remaining);
      else this.delete(layer);
    }
  }

  /** Makes finished layers survive a power cut. */
  async sync(layers: Layer[]): Promise<void> {
    const unsynced = layers.filter((layer) => !this.isSynced(layer));
    if (unsynced.length > 0) await this.blockd.sync(unsynced.map(this.pathOf));
    this.markSynced(unsynced);
  }

  isSynced({ id }: Layer): boolean {
    return this.synced.has(id);
  }

  markSynced(layers: Layer[]): void {
    for (const { id } of layers) this.synced.add(id);
  }

  /**
   * Deletes what a crash left unheld, and from then on whatever is released. Call it only once
   * every stored snapshot holds its layers.
   */
  async startCollecting(): Promise<void> {
    this.collecting = true;
    for (const name of await readdir(this.dir)) {
      const id = name.replace(/\..*/, '');
      if (!this.holders.has(id)) await rm(join(this.dir, name), { force: true });
    }
  }

  /** Waits until the files of released layers are gone. */
  async deleted(): Promise<void> {
    await Promise.all(this.deletions.values());
  }

  private delete(layer: Layer): void {
    this.holders.delete(layer.id);
    if (!this.collecting) return;
    this.synced.delete(layer.id);
    const deletion = Promise.all(layerFiles(this.pathOf(layer)).map((f) => rm(f, { force: true })))
      .catch((err: unknown) => this.log.warn({ err, layer }, 'a layer stays until the next start'))
      .finally(() => this.deletions.delete(layer.id));
    this.deletions.set(layer.id, deletion);
  }
}
