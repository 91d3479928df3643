import { rm } from 'node:fs/promises';
import {
  buildContexts,
  DEFAULT_SHAPE,
  type Image,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import {
  IgnoreRules,
  MAX_CONTEXT_BYTES,
  parseDockerfile,
  parseSteps,
  planBuild,
  quoted,
  startOf,
  type Plan,
} from '@offshoot/dockerfile';
import type { Progress } from '../progress';
import type { Uploads } from '../uploads';
import { Bases, type BaseParts } from './bases';
import { contextReader } from './context';
import { withLayers, type Disk } from './disk';
import { earlier, locating, prepareRecipe, type ReadyStage, type Start } from './recipe';
import { Spool } from './spool';
import { StepRunner, type RunnerParts } from './step-runner';

type Request = ParsedRequestOf<'template.build'>;

export interface BuilderParts extends BaseParts, RunnerParts {
  uploads: Pick<Uploads, 'use'>;
  /** For scratch files. It is the builder's alone, and is emptied at the start. */
  dir: string;
}

function planOf(request: Request): Plan {
  const { dockerfile = '', from, steps = [] } = request;
  const instructions = from === undefined ? parseDockerfile(dockerfile) : parseSteps(from, steps);
  return planBuild(instructions, request);
}

/** Takes the stages in turn, and returns their disks by index. */
async function runStages(
  stages: ReadyStage[],
  runner: StepRunner,
  request: Request,
  progress: Progress,
) {
  const disks = new Map<number, Disk>();
  const diskOf = (start: Start) => (typeof start === 'number' ? earlier(disks, start) : start.disk);
  const total = stages.reduce((sum, { steps }) => sum + 1 + steps.length, 0);
  let count = 0;
  const announce = ({ summary }: { summary: string }) =>
    progress.log(`[${++count}/${total}] ${summary}`);

  for (const { stage, start, steps } of stages) {
    announce(stage.from);
    let disk = diskOf(start);
    for (const step of steps) {
      announce(step);
      const { action } = step;
      if (!action) continue;
      const source =
        step.source && ('tree' in step.source ? step.source : { disk: diskOf(step.source.start) });
      const order = { action, disk, source, noCache: request.noCache || step.noCache };
      const { layers, cached } = await locating(step.where, () => runner.perform(order));
      if (cached) progress.log(`[${count}/${total}] cached`);
      disk = withLayers(disk, layers);
    }
    disks.set(stage.index, disk);
  }
  return disks;
}

/** Builds images from Dockerfiles and lists of steps. */
export class Builder {
  private readonly cleared: Promise<void>;

  constructor(private readonly parts: BuilderParts) {
    const { log, dir } = parts;
    this.cleared = rm(dir, { recursive: true, force: true }).catch((err: unknown) =>
      log.warn({ err }, "an earlier build's scratch files remain"),
    );
  }

  /** Throws `invalid_request`, with the line, for what can be refused without any image or file. */
  check(request: Request): void {
    planOf(request);
    new IgnoreRules(request.dockerignore ?? '');
  }

  /** `start` is the ENTRYPOINT and CMD, if the build itself declared either. `ready` is null. */
  async build(project: string, request: Request, progress: Progress): Promise<Image> {
    const plan = planOf(request);
    for (const name of plan.unusedArgs) {
      progress.log(`warning: no ARG declares the build argument ${quoted(name)}`);
    }
    await this.cleared;
    const spool = new Spool(this.parts.dir, 'it', MAX_CONTEXT_BYTES, progress.signal);
    try {
      return await this.withUploads(project, buildContexts(request), new Map(), async (paths) => {
        const stages = await prepareRecipe(plan, {
          bases: new Bases(this.parts, project, request, progress),
          context: contextReader(request, paths, spool, progress.signal),
          signal: progress.signal,
        });
        return this.run(project, request, stages, progress);
      });
    } catch (error) {
      throw progress.signal.aborted ? progress.signal.reason : error;
    } finally {
      await spool.remove();
    }
  }

  private async run(project: string, request: Request, stages: ReadyStage[], progress: Progress) {
    const { vcpus = DEFAULT_SHAPE.vcpus, memoryMib = DEFAULT_SHAPE.memoryMib } = request;
    const build = { project, shape: { vcpus, memoryMib }, timeoutMs: request.stepTimeoutMs };
    const runner = new StepRunner(this.parts, build, progress);
    const disks = await runStages(stages, runner, request, progress).finally(() => runner.close());
    const target = stages.at(-1);
    if (!target) throw new Error('a plan has no stage');
    const { layers, filesystemBytes } = earlier(disks, target.stage.index);
    const { env, user, cwd, config } = target.settings;
    return {
      layers,
      diskBytes: filesystemBytes,
      defaults: { user, cwd, env: Object.fromEntries(env) },
      warmUp: target.root.image.warmUp,
      start: startOf(target.settings),
      ready: null,
      config,
    };
  }

  /** Keeps all of these uploads while `work` runs, and gives it their paths by digest. */
  private withUploads<T>(
    project: string,
    [digest, ...rest]: string[],
    paths: Map<string, string>,
    work: (paths: Map<string, string>) => Promise<T>,
  ): Promise<T> {
    if (digest === undefined) return work(paths);
    return this.parts.uploads.use(project, digest, (path) =>
      this.withUploads(project, rest, paths.set(digest, path), work),
    );
  }
}
