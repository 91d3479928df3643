import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { loadAssets } from '@offshoot/assets';
import { flattenLayers } from '@offshoot/block-client';
import {
  randomId,
  snapshotManifest,
  type LayerRef,
  type Shape,
  type SharedBoot,
  type VmmIdentity,
} from '@offshoot/contracts';
import { syncPath } from '@offshoot/durable-fs';
import * as z from 'zod';
import { blobFile } from '../stored';
import type { PlainFiles, SpawnBare, SpawnBareBoot } from './bare-vm';
import { bareFirecracker, bareFirecrackerBoot } from './firecracker';
import { bareQemu, bareQemuBoot } from './qemu';

const snapshotFile = z.object({ manifest: snapshotManifest, deviceState: z.string() });

export interface PlainSnapshot extends PlainFiles {
  deviceState: Buffer;
}

/** The baseline: the node's own VMM and snapshots, from plain files on the node's disk. */
export class Floor {
  readonly spawn: SpawnBare;
  private readonly spawnToBoot: SpawnBareBoot;
  private readonly assets = loadAssets();
  private readonly dir: string;
  private readonly disks = new Map<string, string>();

  constructor(
    private readonly home: string,
    private readonly nodeDir: string,
    vmm: VmmIdentity,
    private readonly base?: SharedBoot,
  ) {
    this.dir = mkdtempSync(join(nodeDir, '../floor-'));
    const { firecracker } = this.assets;
    [this.spawn, this.spawnToBoot] =
      vmm.name === 'firecracker' && firecracker
        ? [bareFirecracker(firecracker.binary), bareFirecrackerBoot(firecracker.binary)]
        : [bareQemu(vmm.accelerator), bareQemuBoot(vmm.accelerator)];
  }

  /** Flattens a stored snapshot, or else the boot snapshot of `base`. Each call gives a new memory file. */
  async flatten(snapshotId?: string): Promise<PlainSnapshot> {
    const stored = snapshotId ? this.captured(snapshotId) : this.base;
    if (!stored) throw new Error('this floor was given no boot snapshot');
    const { shape, disk, memory } = stored.manifest;
    const diskKey = JSON.stringify(disk);
    const plainDisk = this.disks.get(diskKey) ?? (await this.plain(disk));
    if (!this.disks.has(diskKey)) this.remove(...this.disks.values());
    this.disks.clear();
    this.disks.set(diskKey, plainDisk);
    const encoded = Buffer.from(stored.deviceState, 'base64');
    const deviceState = snapshotId ? encoded : gunzipSync(encoded);
    return { shape, disk: plainDisk, memory: await this.plain(memory), deviceState };
  }

  /** A VMM that is ready to boot these layers, from a disk of its own that ends with it. */
  async toBoot(shape: Shape, layers: LayerRef[], commandLine: string): ReturnType<SpawnBareBoot> {
    const disk = await this.plain(layers);
    const [kernel, initramfs] = [this.assets.kernel.path, this.assets.initramfs.path];
    const vm = await this.spawnToBoot({ shape, disk, kernel, initramfs, commandLine });
    return { ...vm, end: () => vm.end().then(() => this.remove(disk)) };
  }

  remove(...files: string[]): void {
    for (const file of files) rmSync(file);
  }

  private captured(snapshotId: string): z.infer<typeof snapshotFile> {
    const text = readFileSync(join(this.nodeDir, 'snapshots', `${snapshotId}.json`), 'utf8');
    return snapshotFile.parse(JSON.parse(text));
  }

  /** The file is cached and clean, as the layers that it came from are. */
  private async plain(layers: LayerRef[]): Promise<string> {
    const out = join(this.dir, randomId());
    const paths = layers.map(({ id, digest }) =>
      digest ? blobFile(this.home, digest) : join(this.nodeDir, 'layers', `${id}.lsmt`),
    );
    await flattenLayers(this.assets.blockd, paths, out);
    await syncPath(out);
    return out;
  }
}
