import { createReadStream } from 'node:fs';
import { access } from 'node:fs/promises';
import { loadAssets, readImageDir } from '@offshoot/assets';
import { describeFile, type Origin } from '@offshoot/blob-cache';
import { OffshootError, type BlobRef, type Image } from '@offshoot/contracts';
import { UnusableError } from '@offshoot/service';
import type { Blobs } from './blobs';

/** What nearly every sandbox of `base` runs first. */
const BASE_WARM_UP = [
  ['bash', '-lc', 'ls / | cat; sh -c "sleep 0"'],
  ['python3', '-c', 'import json, os, random, re, subprocess'],
  // The kernel reports free pages two seconds after boot. Left undone, every clone would do it.
  ['sleep', '2.5'],
];

type LayerFile = BlobRef & { path: string };

/**
 * The images that set-up built. Their layers are copied to the object store, because a paused
 * sandbox needs them after the set-up cache has been cleared or a newer `base` has been built.
 */
export class BuiltIn {
  constructor(
    readonly images: { name: string; image: Image }[],
    private readonly files: LayerFile[],
  ) {}

  /** It asks no other service, since snapshot-store may be waiting for the answer. */
  static load(): BuiltIn {
    const { name, sizeBytes, config, files } = readBase();
    const image = {
      layers: files.map(({ digest, sizeBytes }) => ({ digest, sizeBytes })),
      ...{ diskBytes: sizeBytes, defaults: config, warmUp: BASE_WARM_UP, start: null, ready: null },
      config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
    };
    return new BuiltIn([{ name, image }], files);
  }

  /** How to read a layer from its local file, or null if there is none. */
  readonly find = async ({ digest }: BlobRef): Promise<Origin | null> => {
    const path = this.files.find((file) => file.digest === digest)?.path;
    if (!path || (await access(path).catch(() => 'gone'))) return null;
    return (_blob, start, length, signal) =>
      createReadStream(path, { start, end: start + length - 1, signal });
  };

  /** Copies each layer that the store lacks, or has damaged. */
  async mend(blobs: Blobs): Promise<void> {
    for (const { path, ...blob } of this.files) {
      if (await blobs.has([blob])) continue;
      if ((await describeFile(path)).digest === blob.digest) await blobs.keep(blob, path);
      else
        throw new OffshootError(
          'corrupt',
          `${path} is damaged: delete it, and run \`npm run setup\``,
        );
    }
  }
}

function readBase() {
  try {
    const { dir, blobs } = loadAssets().baseImage;
    return { ...readImageDir(dir), files: blobs };
  } catch (cause) {
    throw new UnusableError((cause as Error).message, { cause });
  }
}
