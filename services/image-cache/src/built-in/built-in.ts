import { createReadStream } from 'node:fs';
import { access } from 'node:fs/promises';
import { contentKey, loadAssets, type BlobFile } from '@offshoot/assets';
import { describeFile, type Origin } from '@offshoot/blob-cache';
import {
  blobRef,
  noSuch,
  OffshootError,
  type BlobRef,
  type BuiltInImage,
  type Image,
} from '@offshoot/contracts';
import { Records, type ObjectStore } from '@offshoot/object-store';
import { Assembler, BASE, CannotAssemble, loadRecipes, type Recipe } from '@offshoot/recipes';
import { UnusableError } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import * as z from 'zod';
import type { Blobs } from '../blobs';
import { patiently } from '../patience';
import type { Progress } from '../progress';
import type { Turns } from '../turns';
import { imageOfBase, imageOfRecipe, refOf } from './images';
import { Steps } from './steps';

/** A stored format. No two assemblies give equal bytes, so this says which one a cluster uses. */
const record = z.object({ version: z.literal(1), layers: z.array(blobRef) });

interface Installed {
  base: Image;
  baseFiles: BlobFile[];
  recipes: Recipe[];
  assembler: Assembler;
}

interface Parts {
  store: ObjectStore;
  blobs: () => Blobs;
  turns: Turns;
  log: Logger;
}

/** Reads what set-up built, and the recipes. */
export function loadBuiltIn(ownRecipesDir: string | undefined): Installed {
  try {
    const assets = loadAssets();
    return {
      base: imageOfBase(assets.baseImage),
      baseFiles: assets.baseImage.blobs,
      recipes: loadRecipes(ownRecipesDir).filter(({ listed }) => listed),
      assembler: new Assembler(assets),
    };
  } catch (cause) {
    throw new UnusableError((cause as Error).message, { cause });
  }
}

/**
 * `base`, which set-up built, and the recipes, which are assembled on first use. Their layers are
 * copied to the object store, because a paused sandbox needs them after the cache has been cleared
 * or a newer `base` has been built.
 */
export class BuiltIn {
  private readonly records: Records<typeof record>;
  /** The layers of each recipe that the object store had at the last look. */
  private readonly stored = new Map<Recipe, BlobRef[]>();

  constructor(
    private readonly installed: Installed,
    private readonly parts: Parts,
  ) {
    this.records = new Records(parts.store, 'built-in', record, parts.log);
  }

  /** It asks no other service, since snapshot-store may be waiting for the answer. */
  get images(): BuiltInImage[] {
    const { base, recipes } = this.installed;
    return [
      { name: BASE, image: base, aliases: [], sizes: {} },
      ...recipes.map((recipe) => this.describe(recipe, this.stored.get(recipe))),
    ];
  }

  /** Whether a recipe has this name or alias. */
  hasRecipe(name: string): boolean {
    return this.recipeOf(name) !== undefined;
  }

  /** Sees that a recipe's layers are in the object store. `made` says that they were not. */
  async obtain(name: string, progress: Progress): Promise<BuiltInImage & { made: boolean }> {
    const recipe = this.recipeOf(name);
    if (!recipe) throw noSuch('recipe', name);
    const { signal } = progress;
    const work = async () => {
      const found = await patiently(signal, () => this.look(recipe));
      const layers = found ?? (await this.make(recipe, progress));
      await progress.keep(layers);
      return { ...this.describe(recipe, layers), made: !found };
    };
    return this.parts.turns.run(`built-in:${recipe.name}`, signal, work, () =>
      progress.log(`waiting for ${recipe.name}, which is being assembled`),
    );
  }

  /** How to read a layer from its local file, or null if there is none. */
  readonly find = async ({ digest }: BlobRef): Promise<Origin | null> => {
    const path = this.localFiles().find((file) => file.digest === digest)?.path;
    if (!path || (await access(path).catch(() => 'gone'))) return null;
    return (_blob, start, length, signal) =>
      createReadStream(path, { start, end: start + length - 1, signal });
  };

  /** Copies each layer in use that the store lacks, or has damaged, and learns what is assembled. */
  async mend(): Promise<void> {
    await this.copy(this.installed.baseFiles);
    for (const recipe of this.installed.recipes) await this.look(recipe);
  }

  private recipeOf(name: string): Recipe | undefined {
    return this.installed.recipes.find((each) => each.name === name || each.aliases.includes(name));
  }

  private describe(recipe: Recipe, layers: BlobRef[] | undefined): BuiltInImage {
    const { name, aliases, vcpus, memoryMib, diskMib } = recipe;
    const image = imageOfRecipe(this.installed.base, recipe, layers ?? []);
    return { name, aliases, sizes: { vcpus, memoryMib, diskMib }, image, assembled: !!layers };
  }

  private idOf({ name, key }: Recipe): string {
    return `${name}-${contentKey(key, ...this.installed.base.layers.map(({ digest }) => digest))}`;
  }

  private localFiles(): BlobFile[] {
    const { baseFiles, recipes, assembler } = this.installed;
    const assembled = recipes.flatMap((recipe) => assembler.cached(recipe) ?? []);
    return [...baseFiles, ...assembled.map(({ blob }) => blob)];
  }

  /** The recipe's layers, if it has been assembled and the store has them or can have them again. */
  private async look(recipe: Recipe): Promise<BlobRef[] | null> {
    const layers = (await this.records.get(this.idOf(recipe)))?.layers;
    if (!layers) return null;
    const isLayer = (file: BlobFile) => layers.some(({ digest }) => digest === file.digest);
    await this.copy(this.localFiles().filter(isLayer));
    if (await this.parts.blobs().has(layers)) this.stored.set(recipe, layers);
    else this.stored.delete(recipe);
    return this.stored.get(recipe) ?? null;
  }

  private async make(recipe: Recipe, progress: Progress): Promise<BlobRef[]> {
    const { assembler, baseFiles } = this.installed;
    const steps = new Steps(progress);
    if (!assembler.cached(recipe))
      progress.log(`assembling ${recipe.name}, which only its first use has to wait for`);
    const assembled = await assembler.assemble(recipe, steps).catch((cause: unknown) => {
      progress.signal.throwIfAborted();
      throw explain(recipe.name, cause as Error);
    });
    const files = [...baseFiles, ...assembled.map(({ blob }) => blob)];
    const layers = files.map(refOf);
    steps.step(`${recipe.name}: store the layers`);
    await progress.keep(layers);
    await patiently(progress.signal, async () => {
      await this.copy(files);
      await this.records.put(this.idOf(recipe), { version: 1, layers });
    });
    steps.end();
    this.stored.set(recipe, layers);
    return layers;
  }

  private async copy(files: BlobFile[]): Promise<void> {
    const blobs = this.parts.blobs();
    for (const { path, ...blob } of files) {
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

function explain(name: string, cause: Error): OffshootError {
  if (cause instanceof OffshootError) return cause;
  if (!(cause instanceof CannotAssemble)) {
    const message = `the template "${name}" could not be assembled: ${cause.message}`;
    return new OffshootError('build_failed', message, { cause });
  }
  const message =
    `the template "${name}" is not assembled, and image-cache cannot do that here: ${cause.message}. ` +
    `Run \`npm run setup -- --template ${name}\` in the checkout, then restart or deploy it again`;
  return new OffshootError('unsupported', message, { cause });
}
