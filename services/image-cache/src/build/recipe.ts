import { OffshootError } from '@offshoot/contracts';
import {
  evaluateStage,
  located,
  quoted,
  settingsOf,
  type Origin,
  type Plan,
  type Settings,
  type Stage,
  type Step,
} from '@offshoot/dockerfile';
import { Allowance } from './allowance';
import type { Base, Bases } from './bases';
import type { FileTree } from './file-tree';
import { contextShelf, select } from './select';

/** blockd stacks 1024 layers and overlaybd 255, and a sandbox's snapshots add up to 32. */
export const MAX_LAYERS = 220;

/** An image, or the index of an earlier stage. */
export type Start = Base | number;

export interface ReadyStep extends Step {
  /** What a COPY takes its paths from. */
  source: { start: Start } | { tree: FileTree } | null;
}

export interface ReadyStage {
  stage: Stage;
  start: Start;
  /** The image at the bottom, through any earlier stages. */
  root: Base;
  steps: ReadyStep[];
  settings: Settings;
  /** The most that it can have at its end. */
  layerCount: number;
}

export interface Ingredients {
  bases: Bases;
  /** The request's own if `digest` is undefined. */
  context(digest: string | undefined): Promise<FileTree | null>;
  signal: AbortSignal;
}

export async function locating<T>(where: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw located(where, error);
  }
}

/** The stages whose layers end up in the template. */
function lineageOf({ stages }: Plan): Set<number> {
  const lineage = new Set(stages.slice(-1).map(({ index }) => index));
  for (const { index, base } of [...stages].reverse()) {
    if (lineage.has(index) && base.kind === 'stage') lineage.add(base.index);
  }
  return lineage;
}

export function earlier<T>(stages: Map<number, T>, index: number): T {
  const stage = stages.get(index);
  if (stage === undefined) throw new Error(`stage ${index} is needed before it is ready`);
  return stage;
}

/** Docker would run a base's triggers here, so a build without them would be another image. */
function refuseTriggers(start: Start): void {
  const [trigger] = typeof start === 'number' ? [] : start.image.config.onBuild;
  if (trigger === undefined) return;
  const message = `the base has ONBUILD triggers, such as ${quoted(trigger)}, which are not supported`;
  throw new OffshootError('invalid_request', message);
}

/**
 * Fetches a plan's images, expands its instructions and looks for its files, so that all that can
 * be found wrong without a guest is found before any step runs.
 */
export async function prepareRecipe(plan: Plan, ingredients: Ingredients): Promise<ReadyStage[]> {
  const { bases, signal } = ingredients;
  const lineage = lineageOf(plan);
  const ready = new Map<number, ReadyStage>();
  const startOf = async (origin: Origin, isTemplateBase: boolean): Promise<Start> =>
    origin.kind === 'stage' ? origin.index : bases.obtain(origin, isTemplateBase);

  async function sourceOf({ action }: Step): Promise<ReadyStep['source']> {
    if (action?.kind !== 'copy') return null;
    const paths = action.sources.flatMap((source) => (source.kind === 'path' ? [source.path] : []));
    if (paths.length === 0) return null;
    if (action.from) return { start: await startOf(action.from, false) };
    const tree = await ingredients.context(action.context);
    if (!tree) throw new OffshootError('invalid_request', 'the build has no context to copy from');
    const allowance = new Allowance('what the step copies', signal);
    for (const path of paths) await select(contextShelf(tree), path, allowance);
    return { tree };
  }

  for (const stage of plan.stages) {
    const start = await locating(stage.from.where, async () => {
      const base = await startOf(stage.base, lineage.has(stage.index));
      refuseTriggers(base);
      return base;
    });
    const below =
      typeof start === 'number'
        ? earlier(ready, start)
        : { root: start, settings: settingsOf(start.image), layerCount: start.disk.layers.length };
    const evaluated = evaluateStage(plan, stage, below.settings);
    let { layerCount } = below;
    const steps = [];
    for (const step of evaluated.steps) {
      if (step.action && ++layerCount > MAX_LAYERS) {
        const message = `${step.where}: a stage has at most ${MAX_LAYERS} layers, its base's included; join some RUN or COPY steps`;
        throw new OffshootError('invalid_request', message);
      }
      steps.push({ ...step, source: await locating(step.where, () => sourceOf(step)) });
    }
    const { settings } = evaluated;
    ready.set(stage.index, { stage, start, root: below.root, steps, settings, layerCount });
  }
  return [...ready.values()];
}
