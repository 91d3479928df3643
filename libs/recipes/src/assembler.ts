import { existsSync, statSync } from 'node:fs';
import { open, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import {
  contentKey,
  ensureArtifact,
  fileDigest,
  readImageDir,
  readJsonFile,
  run,
  type Assets,
  type BlobFile,
} from '@offshoot/assets';
import { compressLayer } from '@offshoot/block-client';
import { blobRef } from '@offshoot/contracts';
import { probeTools } from '@offshoot/rootfs';
import * as z from 'zod';
import { isolation } from './isolation';
import { makeLayer } from './make-layer';
import { writePackageSettings } from './package-settings';
import { templatesDir, type Recipe } from './recipe';

/** The files of `base`, in its folder. */
export const BASE_TREE = 'root.tar.zst';

const MANIFEST = 'layer.json';
const BLOB = 'layer.zfile';
/** All that an installation which assembles nothing needs of a layer's folder. */
export const SHIPPED_FILES = [MANIFEST, BLOB];
/** These two serve only the recipes that extend this one. */
const LAYER = 'layer.lsmt';
const CHANGES = 'changes.tar';

const INSTALL_LIMIT_MS = 30 * 60_000;

/** A stored format. */
const manifest = z.object({ version: z.literal(1), blob: blobRef });

export interface AssemblyWatcher {
  /** A step has begun, and the one before it is over. One that counts bytes is told of again. */
  step(label: string, doneBytes?: number, totalBytes?: number): void;
  signal: AbortSignal;
}

/** The fault is this machine's, not the recipe's. */
export class CannotAssemble extends Error {
  override name = 'CannotAssemble';
}

export interface AssemblerOptions extends Pick<Assets, 'blockd' | 'baseImage' | 'layersDir'> {
  /** Gives the words that run a program as root, where the account cannot do so by itself. */
  elevate?: () => string[];
}

interface Assembled {
  dir: string;
  blob: BlobFile;
}

/** Makes each recipe's layer on this machine, once, and keeps it in the cache. */
export class Assembler {
  constructor(private readonly options: AssemblerOptions) {}

  /** Its layers above `base`, lowest first, or null if the cache lacks any. */
  cached(recipe: Recipe): Assembled[] | null {
    const below = recipe.parent ? this.cached(recipe.parent) : [];
    try {
      return below && [...below, readAssembled(this.dirOf(recipe, below))];
    } catch {
      // Missing or damaged, it has to be assembled.
      return null;
    }
  }

  /** Its layers above `base`, lowest first. Those that the cache lacks are made now. */
  async assemble(recipe: Recipe, watcher: AssemblyWatcher): Promise<Assembled[]> {
    const cached = this.cached(recipe);
    if (cached) return cached;
    const below = recipe.parent ? await this.assemble(recipe.parent, watcher) : [];
    const asRoot = await this.requireMeans();
    const dir = await ensureArtifact({
      dir: this.dirOf(recipe, below),
      check: readAssembled,
      signal: watcher.signal,
      onWait: () => watcher.step(`${recipe.name}: wait for another assembly`),
      build: async (workDir) => {
        await this.install(recipe, below, asRoot, workDir, watcher);
        await this.convert(recipe, below, workDir, watcher);
      },
    });
    return [...below, readAssembled(dir)];
  }

  /** A layer holds blocks, so it fits only the very layers that it was made on. */
  private dirOf({ name, key }: Recipe, below: Assembled[]): string {
    const { baseImage, layersDir } = this.options;
    const digests = [...baseImage.blobs, ...below.map(({ blob }) => blob)].map((b) => b.digest);
    return join(layersDir, `${name}-${contentKey(key, ...digests)}`);
  }

  private async requireMeans(): Promise<string[]> {
    if (!existsSync(join(this.options.baseImage.dir, BASE_TREE)))
      throw new CannotAssemble('this installation does not have the files that `base` is made of');
    await probeTools().catch((cause: unknown) => {
      throw new CannotAssemble((cause as Error).message, { cause });
    });
    const asRoot = (await isolation()) ?? this.options.elevate?.();
    if (asRoot) return asRoot;
    throw new CannotAssemble(
      'it takes apt, zstd and bubblewrap, and either root or user namespaces with a range in /etc/subuid',
    );
  }

  /** Leaves what the recipe changes as a tar. */
  private async install(
    recipe: Recipe,
    below: Assembled[],
    [program = '', ...words]: string[],
    workDir: string,
    watcher: AssemblyWatcher,
  ): Promise<void> {
    const settings = join(workDir, 'settings');
    await writePackageSettings(settings);
    const trees = [
      join(this.options.baseImage.dir, BASE_TREE),
      ...below.map(({ dir }) => join(dir, `${CHANGES}.zst`)),
    ];
    const script = ['sh', join(templatesDir(), 'assemble.sh'), recipe.dir, settings, ...trees];
    const signal = AbortSignal.any([watcher.signal, AbortSignal.timeout(INSTALL_LIMIT_MS)]);
    const changes = await open(join(workDir, CHANGES), 'w');
    try {
      await run(program, [...words, ...script], {
        cwd: '/',
        stdoutFd: changes.fd,
        signal,
        name: 'the recipe',
        onStderr(text) {
          for (const [, step] of text.matchAll(/^assemble: (.+)$/gm))
            watcher.step(`${recipe.name}: ${step}`);
        },
      });
    } finally {
      await changes.close();
      await rm(settings, { recursive: true });
    }
  }

  private async convert(
    { name }: Recipe,
    below: Assembled[],
    workDir: string,
    watcher: AssemblyWatcher,
  ): Promise<void> {
    const { blockd, baseImage } = this.options;
    const { signal } = watcher;
    const base = readImageDir(baseImage.dir);
    const inWork = (file: string) => join(workDir, file);
    const totalBytes = (await stat(inWork(CHANGES))).size;
    let doneBytes = 0;
    await makeLayer({
      blockdBinary: blockd,
      changes: inWork(CHANGES),
      out: inWork(LAYER),
      signal,
      diskBytes: base.sizeBytes,
      below: [
        ...base.layers.map(({ file }) => join(baseImage.dir, file)),
        ...below.map(({ dir }) => join(dir, LAYER)),
      ],
      onRead: (bytes) => watcher.step(`${name}: write the layer`, (doneBytes += bytes), totalBytes),
    });
    watcher.step(`${name}: compress the layer`);
    await compressLayer(blockd, inWork(LAYER), inWork(BLOB));
    await run('zstd', ['-1', '--quiet', '--rm', inWork(CHANGES)], { signal });
    const written: z.infer<typeof manifest> = {
      version: 1,
      blob: { digest: await fileDigest(inWork(BLOB)), sizeBytes: (await stat(inWork(BLOB))).size },
    };
    await writeFile(inWork(MANIFEST), `${JSON.stringify(written, null, 2)}\n`);
  }
}

function readAssembled(dir: string): Assembled {
  const { blob } = readJsonFile(join(dir, MANIFEST), manifest);
  const path = join(dir, BLOB);
  if (statSync(path).size !== blob.sizeBytes) throw new Error(`${path} has the wrong size`);
  return { dir, blob: { ...blob, path } };
}
