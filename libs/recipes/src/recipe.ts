import { existsSync, lstatSync, readdirSync, readFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { checkoutRoot, contentKey, readJsonFile } from '@offshoot/assets';
import { sizes } from '@offshoot/contracts';
import * as z from 'zod';

/** The image that set-up builds, and that every recipe stands on in the end. */
export const BASE = 'base';

const DESCRIPTION = 'recipe.json';
/** What a layer is made from. */
const INPUTS = ['packages.txt', 'customize.sh', 'files'];

const name = z.string().regex(/^[a-z0-9][a-z0-9-]{0,62}$/, 'must be lower-case words and dashes');
const script = z.string().min(1);

/** docs/templates.md describes it. */
const description = z
  .strictObject({
    version: z.literal(1),
    extends: name,
    listed: z.boolean().default(true),
    aliases: z.array(name).default([]),
    ...sizes.shape,
    env: z.record(z.string().regex(/^[A-Za-z_]\w*$/), z.string()).default({}),
    ports: z.array(z.int().min(1).max(65535)).default([]),
    warmUp: z.array(script).default([]),
    start: script.optional(),
    ready: script.optional(),
    readyTimeoutMs: z.int().positive().optional(),
  })
  .refine(({ ready, readyTimeoutMs }) => ready !== undefined || readyTimeoutMs === undefined, {
    path: ['readyTimeoutMs'],
    message: 'goes with "ready"',
  })
  .refine(({ listed, aliases }) => listed || aliases.length === 0, {
    path: ['aliases'],
    message: 'a recipe that is not listed has no names',
  });

/** A folder's description, with what it inherits filled in. */
export interface Recipe extends Omit<z.output<typeof description>, 'version' | 'extends'> {
  name: string;
  dir: string;
  /** Null if it extends `base`. */
  parent: Recipe | null;
  /** Covers all that its layer and those below are made from, except `base`. */
  key: string;
}

export const templatesDir = () => join(checkoutRoot(), 'deploy/templates');

/** Every recipe that comes with the platform, and those in the folder `ownDir`. */
export function loadRecipes(ownDir?: string): Recipe[] {
  const dirs = new Map<string, string>();
  const taken = new Set([BASE]);
  const claim = (wanted: string, dir: string) => {
    if (!name.safeParse(wanted).success)
      throw new Error(`${dir}: a recipe's name is lower-case words and dashes`);
    if (taken.has(wanted)) throw new Error(`${dir}: there is already a template "${wanted}"`);
    taken.add(wanted);
  };
  for (const dir of [templatesDir(), ...(ownDir ? [ownDir] : [])].flatMap(recipeFolders)) {
    claim(basename(dir), dir);
    dirs.set(basename(dir), dir);
  }

  const loaded = new Map<string, Recipe>();
  const load = (dir: string, children: string[]): Recipe => {
    const known = loaded.get(dir);
    if (known) return known;
    if (children.includes(dir)) throw new Error(`${dir}: the recipe extends itself`);
    const { extends: below, ...own } = readJsonFile(join(dir, DESCRIPTION), description);
    const parentDir = dirs.get(below);
    if (!parentDir && below !== BASE) throw new Error(`${dir}: there is no recipe "${below}"`);
    const parent = parentDir ? load(parentDir, [...children, dir]) : null;
    for (const alias of own.aliases) claim(alias, dir);
    const recipe: Recipe = {
      ...parent,
      ...own,
      env: { ...parent?.env, ...own.env },
      ports: [...new Set([...(parent?.ports ?? []), ...own.ports])],
      warmUp: [...(parent?.warmUp ?? []), ...own.warmUp],
      name: basename(dir),
      dir,
      parent,
      key: keyOf(dir, parent),
    };
    loaded.set(dir, recipe);
    return recipe;
  };
  return [...dirs.values()].map((dir) => load(dir, []));
}

function recipeFolders(parent: string): string[] {
  const dirs = readdirSync(parent).map((each) => join(parent, each));
  return dirs.filter((dir) => existsSync(join(dir, DESCRIPTION))).sort();
}

/** Modes and times are left out, since checkouts and copies differ in them. */
function keyOf(dir: string, parent: Recipe | null): string {
  const contents = (path: string): (string | Buffer)[] => {
    const whole = join(dir, path);
    const found = lstatSync(whole, { throwIfNoEntry: false });
    if (!found) return [];
    if (found.isFile()) return [path, readFileSync(whole)];
    if (!found.isDirectory())
      throw new Error(`${whole} is no plain file or folder: make it in customize.sh`);
    const names = readdirSync(whole).sort();
    return [`${path}/`, ...names.flatMap((each) => contents(join(path, each)))];
  };
  const method = readFileSync(join(templatesDir(), 'assemble.sh'));
  return contentKey(parent?.key ?? BASE, method, ...INPUTS.flatMap(contents));
}
