import {
  Assembler,
  AS_ROOT,
  loadRecipes,
  type AssemblerOptions,
  type Recipe,
} from '@offshoot/recipes';
import { withProgress } from './progress';
import { requireSudo } from './sudo';

/** The recipes that `--template NAME` asks for, among set-up's arguments. */
export function wantedRecipes(args: string[], always: string[]): Recipe[] {
  const names = args.flatMap((arg, index) => (arg === '--template' ? [args[index + 1] ?? ''] : []));
  const recipes = loadRecipes(process.env.OFFSHOOT_RECIPES || undefined);
  return [...new Set([...always, ...names])].map((name) => {
    const found = recipes.find((each) => each.name === name || each.aliases.includes(name));
    if (found) return found;
    const known = recipes.filter(({ listed }) => listed).map((each) => each.name);
    throw new Error(`--template: there is no recipe "${name}", only: ${known.join(', ')}`);
  });
}

/** Assembles built-in templates ahead of their first use. */
export async function ensureTemplates(recipes: Recipe[], options: AssemblerOptions): Promise<void> {
  const elevate = () => {
    requireSudo('to assemble a template: its packages are installed in a root of their own');
    return ['sudo', ...AS_ROOT];
  };
  const assembler = new Assembler({ ...options, elevate });
  const unwatched = { step: () => undefined, signal: new AbortController().signal };
  for (const recipe of recipes) {
    if (assembler.cached(recipe)) continue;
    await withProgress(`assembling the ${recipe.name} template`, () =>
      assembler.assemble(recipe, unwatched),
    );
  }
}
