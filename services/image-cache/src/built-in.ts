import { loadAssets, readImageDir } from '@offshoot/assets';
import type { Image } from '@offshoot/contracts';
import { UnusableError } from '@offshoot/service';
import type { Blobs } from './blobs';

/** What nearly every sandbox of `base` runs first. */
const BASE_WARM_UP = [
  ['bash', '-lc', 'ls / | cat; sh -c "sleep 0"'],
  ['python3', '-c', 'import json, os, random, re, subprocess'],
  // The kernel reports free pages two seconds after boot. Left undone, every clone would do it.
  ['sleep', '2.5'],
];

function readBase() {
  try {
    const { dir, blobs } = loadAssets().baseImage;
    return { ...readImageDir(dir), files: blobs };
  } catch (cause) {
    throw new UnusableError((cause as Error).message, { cause });
  }
}

/**
 * The images that set-up built. Their layers are copied to the object store, because a paused
 * sandbox needs them after the set-up cache has been cleared or a newer `base` has been built.
 */
export async function loadBuiltIn(blobs: Blobs): Promise<{ name: string; image: Image }[]> {
  const { name, sizeBytes, config, files } = readBase();
  for (const { path, digest } of files) {
    if ((await blobs.has(digest)) || (await blobs.put(path)).digest === digest) continue;
    throw new UnusableError(`${path} is damaged: delete it, and run \`npm run setup\``);
  }
  const image = {
    layers: files.map(({ digest, sizeBytes }) => ({ digest, sizeBytes })),
    ...{ diskBytes: sizeBytes, defaults: config, warmUp: BASE_WARM_UP, start: null, ready: null },
    config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
  };
  return [{ name, image }];
}
