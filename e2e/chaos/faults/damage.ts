import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { snapshotManifest, type LayerRef, type SnapshotManifest } from '@offshoot/contracts';
import { REPLICAS } from '../cluster/cluster';
import { textOf, unlessGone } from '../cluster/shell';
import type { Random } from '../random';
import type { Scene } from './kinds';

const SPOTS = 16;
const CHUNKS = 20;

/** Flips bits in several places, so that a reader is likely to meet one. */
function garble(bytes: Buffer, random: Random, spots = SPOTS): Buffer {
  for (let n = 0; n < spots && bytes.length > 0; n++) {
    const at = random.between(0, bytes.length - 1);
    bytes.writeUInt8(bytes.readUInt8(at) ^ (1 << random.between(0, 7)), at);
  }
  return bytes;
}

/** In place, as a failing disk would. False if the file has gone. */
const garbleFile = (path: string, random: Random) =>
  unlessGone(() => (writeFileSync(path, garble(readFileSync(path), random), { flag: 'r+' }), true));

/** The manifest in a stored object or a node's file, unless that is damaged or has none. */
export function manifestIn(text: string): SnapshotManifest | undefined {
  const search = (value: unknown): SnapshotManifest | undefined =>
    typeof value !== 'object' || value === null
      ? undefined
      : (snapshotManifest.safeParse(value).data ?? Object.values(value).map(search).find(Boolean));
  try {
    return search(JSON.parse(text));
  } catch {
    return undefined;
  }
}

/** The layers that its sandbox and that one's ancestors wrote. Images and boots are everybody's. */
const ownLayers = ({ disk, memory }: SnapshotManifest): LayerRef[] =>
  [...disk, ...memory].filter(({ digest, own }) => own ?? digest === undefined);

function ownerOf({ families }: Scene, manifest: SnapshotManifest | undefined) {
  if (!manifest || manifest.origin.kind === 'boot') return undefined;
  const { sandboxId, kind } = manifest.origin;
  const family = families.get(sandboxId);
  // A named snapshot has no sandbox of its own.
  return family && { manifest, family, sandboxId: kind === 'named' ? '' : sandboxId };
}

async function storedSnapshot(scene: Scene) {
  const { bucket } = scene.cluster;
  const keys = (await bucket.keys()).filter((key) => key.endsWith('.json'));
  for (const key of scene.random.shuffled(keys)) {
    const bytes = await bucket.read(key);
    const owner = ownerOf(scene, manifestIn(bytes.toString()));
    if (owner) return { ...owner, key, bytes };
  }
  return undefined;
}

/** Each of these says what it damaged, or nothing if it found no victim. */
export const damage = {
  async manifest(scene: Scene): Promise<string | undefined> {
    const victim = await storedSnapshot(scene);
    if (!victim) return undefined;
    const { family, sandboxId, key, bytes } = victim;
    scene.harm({ kind: 'damaged', where: 'store', family, sandboxId });
    await scene.cluster.bucket.write(key, garble(bytes, scene.random, scene.random.between(1, 3)));
    return key;
  },

  async blob(scene: Scene): Promise<string | undefined> {
    const victim = await storedSnapshot(scene);
    const digest = victim && scene.random.pick(ownLayers(victim.manifest))?.digest;
    if (!digest) return undefined;
    const key = `blobs/${digest.replace(':', '/')}`;
    const bytes = await scene.cluster.bucket.read(key);
    scene.harm({ kind: 'damaged', where: 'store', family: victim.family });
    await scene.cluster.bucket.write(key, garble(bytes, scene.random));
    return `${key} of the family ${victim.family}`;
  },

  layer(scene: Scene): string | undefined {
    for (const node of scene.random.shuffled(scene.cluster.nodes)) {
      const name = scene.random.pick(node.list('snapshots'));
      const owner = name && ownerOf(scene, manifestIn(textOf(node.path('snapshots', name))));
      const layers = owner ? ownLayers(owner.manifest).filter(({ digest }) => !digest) : [];
      const layer = scene.random.pick(layers);
      if (!owner || !layer) continue;
      if (!garbleFile(node.path('layers', `${layer.id}.lsmt`), scene.random)) continue;
      scene.harm({ kind: 'damaged', where: 'node', family: owner.family });
      return `layer ${layer.id} on ${node.id}, of the family ${owner.family}`;
    }
    return undefined;
  },

  /** A cache holds only copies, so this excuses nothing. */
  chunks({ cluster, random, node }: Scene): string | undefined {
    const dirs = [node.path('cache'), ...REPLICAS.map((n) => cluster.imageCacheDir(n))];
    const damaged = dirs.flatMap((dir) => {
      const names = unlessGone(() => readdirSync(dir, { recursive: true, encoding: 'utf8' })) ?? [];
      return random
        .shuffled(names.filter((name) => /[0-9a-f]{64}\/\d+$/.test(name)))
        .slice(0, CHUNKS)
        .filter((name) => garbleFile(join(dir, name), random));
    });
    return damaged.length > 0
      ? `${damaged.length} chunks, on ${node.id} and in image-cache`
      : undefined;
  },
};
