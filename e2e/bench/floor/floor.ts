import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { loadAssets } from '@offshoot/assets';
import { flattenLayers } from '@offshoot/block-client';
import { randomId, snapshotManifest, type LayerRef, type VmmIdentity } from '@offshoot/contracts';
import { syncPath } from '@offshoot/durable-fs';
import { z } from 'zod';
import type { PlainFiles, SpawnBare } from './bare-vm';
import { bareFirecracker } from './firecracker';
import { bareQemu } from './qemu';

const snapshotFile = z.object({ manifest: snapshotManifest, deviceState: z.string() });

export interface PlainSnapshot extends PlainFiles {
  deviceState: Buffer;
}

/** The baseline: the node's own VMM and snapshots, from plain files on the node's disk. */
export class Floor {
  readonly spawn: SpawnBare;
  private readonly assets = loadAssets();
  private readonly dir: string;
  private readonly disks = new Map<string, string>();

  constructor(
    private readonly nodeDir: string,
    vmm: VmmIdentity,
  ) {
    this.dir = mkdtempSync(join(nodeDir, '../floor-'));
    const { firecracker } = this.assets;
    this.spawn =
      vmm.name === 'firecracker' && firecracker
        ? bareFirecracker(firecracker.binary)
        : bareQemu(vmm.accelerator);
  }

  /** Flattens a stored snapshot, or else the boot snapshot. Each call gives a new memory file. */
  async flatten(snapshotId?: string): Promise<PlainSnapshot> {
    const folder = join(this.nodeDir, 'snapshots');
    const names = snapshotId ? [`${snapshotId}.json`] : readdirSync(folder);
    const stored = names
      .map((name) => snapshotFile.parse(JSON.parse(readFileSync(join(folder, name), 'utf8'))))
      .find(({ manifest }) => snapshotId ?? manifest.origin.kind === 'boot');
    if (!stored) throw new Error('the node has no boot snapshot');
    const { shape, disk, memory } = stored.manifest;
    const diskKey = JSON.stringify(disk);
    const plainDisk = this.disks.get(diskKey) ?? (await this.plain(disk));
    if (!this.disks.has(diskKey)) this.remove(...this.disks.values());
    this.disks.clear();
    this.disks.set(diskKey, plainDisk);
    const deviceState = Buffer.from(stored.deviceState, 'base64');
    return { shape, disk: plainDisk, memory: await this.plain(memory), deviceState };
  }

  remove(...files: string[]): void {
    for (const file of files) rmSync(file);
  }

  /** The file is cached and clean, as the layers that it came from are. */
  private async plain(layers: LayerRef[]): Promise<string> {
    const out = join(this.dir, randomId());
    const paths = layers.map(({ id }) => join(this.nodeDir, 'layers', `${id}.lsmt`));
    await flattenLayers(this.assets.blockd, paths, out);
    await syncPath(out);
    return out;
  }
}
