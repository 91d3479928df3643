import {
  bootableOf,
  buildContexts,
  hasCode,
  nameOfUpload,
  OffshootError,
  withoutTag,
  type Bootable,
  type Image,
  type ParsedRequestOf,
  type RegistryAuths,
  type Template,
} from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';
import { Slots } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import type { Builder } from '../build';
import type { BuiltIn } from '../built-in';
import type { ImageSource, Importer } from '../import';
import { showBoot, type Progress } from '../progress';
import type { Retention } from '../retention';
import type { Uploads } from '../uploads';
import type { Cluster, Entry } from './cluster';
import type { JobProgress, Order, Work } from './order';
import { prepare } from './prepare';

const DEFAULT_READY_TIMEOUT_MS = 60_000;
const DEFAULT_SHELL = ['/bin/sh', '-c'];
/** How a node says that a start command has failed, or could not be run. */
const START_FAILURE = /^the (start command|image cannot run a command)/;
export const MAX_IMPORTS = 16;
export const MAX_BUILDS = 4;

type Pull = ParsedRequestOf<'template.pull'>;
type Build = ParsedRequestOf<'template.build'>;

export interface WorkParts {
  importer: Pick<Importer, 'import'>;
  builder: Pick<Builder, 'check' | 'build'>;
  builtIn: Pick<BuiltIn, 'hasRecipe' | 'obtain'>;
  uploads: Pick<Uploads, 'require' | 'hold'>;
  retention: Pick<Retention, 'during'>;
  cluster: Cluster;
  log: Logger;
}

/** Where a pull's image comes from, and the words for that. */
function originOf({ image, upload = '', select }: Pull): { from: ImageSource; source: string } {
  if (image === undefined) return { from: { upload, ref: select }, source: `upload@${upload}` };
  const { canonical } = parseReference(image);
  return { from: { reference: canonical }, source: canonical };
}

function namesOf({ kind, request }: Exclude<Order, { kind: 'prepare' }>): string[] {
  if (kind === 'pull') {
    const { name, upload } = request;
    return [name ?? (upload === undefined ? originOf(request).source : nameOfUpload(upload))];
  }
  const { name, tags } = request;
  return [...new Set([name, ...tags.map((tag) => `${withoutTag(name)}:${tag}`)])];
}

function uploadsOf({ kind, request }: Exclude<Order, { kind: 'prepare' }>): string[] {
  if (kind === 'build') return buildContexts(request);
  return request.upload === undefined ? [] : [request.upload];
}

function withCommands(image: Image, request: Pull | Build): Image {
  const { start, ready, readyTimeoutMs: timeoutMs = DEFAULT_READY_TIMEOUT_MS } = request;
  const argvOf = (script: string) => [...(image.config.shell ?? DEFAULT_SHELL), script];
  return {
    ...image,
    start: start === undefined ? image.start : start === null ? null : argvOf(start),
    ready: ready === undefined ? image.ready : { argv: argvOf(ready), timeoutMs },
  };
}

/** For a start command that the request did not give, and that its user may not know of. */
function blameEntrypoint(error: unknown): unknown {
  if (!hasCode(error, 'build_failed', 'invalid_image') || !START_FAILURE.test(error.message))
    return error;
  const hint =
    'ENTRYPOINT and CMD run before the snapshot, unless you give --no-start ("start": null)';
  return new OffshootError(error.code, `${hint}; ${error.message}`, { cause: error });
}

/** Pulls, builds and prepares: each gets an image, perhaps boots it, and names it. */
export class TemplateWork implements Work {
  private readonly imports = new Slots(MAX_IMPORTS);
  private readonly builds = new Slots(MAX_BUILDS);
  private readonly boots = new Slots(MAX_IMPORTS);

  constructor(private readonly parts: WorkParts) {}

  async check(project: string, order: Order): Promise<void> {
    if (order.kind === 'prepare') return;
    const { ready, readyTimeoutMs } = order.request;
    if (readyTimeoutMs !== undefined && ready === undefined) {
      throw new OffshootError('invalid_request', 'readyTimeoutMs: goes with "ready"');
    }
    if (order.kind === 'build') this.parts.builder.check(order.request);
    else originOf(order.request);
    await this.parts.cluster.checkNames(project, namesOf(order));
    await this.parts.uploads.require(project, uploadsOf(order));
  }

  run(project: string, order: Order, watcher: JobProgress): Promise<Template | null> {
    return this.parts.retention.during(watcher, (progress) =>
      this.carryOut(project, order, progress),
    );
  }

  private async carryOut(project: string, order: Order, progress: JobProgress & Progress) {
    const { uploads, cluster, log } = this.parts;
    if (order.kind === 'prepare') {
      const steps = {
        import: this.import.bind(this),
        assemble: this.assemble.bind(this),
        boot: this.boot.bind(this),
        findImage: cluster.findImage.bind(cluster),
        register: (entry: Entry) => this.register(entry, progress),
        log,
      };
      await prepare(steps, project, order.request, progress);
      return null;
    }
    const hold = await uploads.hold(project, progress.id, uploadsOf(order));
    let outcome: Parameters<typeof hold.release>[0] = 'unused';
    try {
      const template = await this.make(project, order, progress);
      outcome = 'used';
      return template;
    } catch (error) {
      if (order.kind === 'pull' && hasCode(error, 'invalid_image', 'too_large')) outcome = 'bad';
      throw error;
    } finally {
      await hold
        .release(outcome)
        .catch((err: unknown) => log.warn({ err }, 'an upload cannot be removed'));
    }
  }

  import(
    project: string,
    source: ImageSource,
    options: { diskMib?: number; auths?: RegistryAuths },
    progress: Progress,
  ): Promise<Image> {
    return inTurn(this.imports, 'imports', progress, () =>
      this.parts.importer.import(project, source, options, progress),
    );
  }

  /** If `text` stands for a built-in recipe, sees that it is assembled. True if it was not. */
  private async assemble(project: string, text: string, progress: Progress): Promise<boolean> {
    const { builtIn, cluster } = this.parts;
    if (!builtIn.hasRecipe(text.replace(/:latest$/, ''))) return false;
    const found = await cluster.find(project, text, progress);
    return found?.assembled === false && (await builtIn.obtain(found.name, progress)).made;
  }

  private async make(
    project: string,
    order: Exclude<Order, { kind: 'prepare' }>,
    progress: JobProgress & Progress,
  ): Promise<Template> {
    const { kind, request } = order;
    const base = kind === 'build' ? await this.inherited(project, request, progress) : undefined;
    const { vcpus = base?.sizes.vcpus, memoryMib = base?.sizes.memoryMib } = request;
    const { diskMib = base?.sizes.diskMib, auths } = request;
    const sizes = { vcpus, memoryMib, diskMib };
    const made =
      kind === 'pull'
        ? await this.import(project, originOf(request).from, { diskMib, auths }, progress)
        : await this.build(project, { ...request, ...sizes }, progress);
    // A ready check belongs to its start command.
    const { start, ready } = base && request.start === undefined ? base.image : made;
    const image = withCommands({ ...made, start, ready }, request);
    // Even with no boot, sizes that could never start are refused now.
    bootableOf(image, sizes);
    if (kind === 'build' || request.boot || (request.start ?? request.ready) !== undefined) {
      await showBoot(progress, () => this.boot(project, bootableOf(image, sizes), progress)).catch(
        (error: unknown) => {
          throw made.start && request.start === undefined ? blameEntrypoint(error) : error;
        },
      );
    }
    const source = kind === 'pull' ? originOf(request).source : 'build';
    const names = namesOf(order);
    return this.register({ project, names, source, image, sizes }, progress);
  }

  private async inherited(project: string, { inherit, from = '' }: Build, progress: Progress) {
    if (!inherit) return undefined;
    const found = await this.parts.cluster.findImage(project, from, progress);
    if (found) return found;
    const message = `from: there is no template ${JSON.stringify(from)} that was pulled or built`;
    throw new OffshootError('not_found', message);
  }

  /** A replica that has lost the job must not move a name. */
  private register(entry: Entry, progress: JobProgress & Progress): Promise<Template> {
    return this.parts.cluster.register(entry, progress, () => progress.confirm());
  }

  private build(project: string, request: Build, progress: Progress): Promise<Image> {
    return inTurn(this.builds, 'builds', progress, async () => {
      // After a stack's restart this service is up before any node is.
      await this.parts.cluster.pickNode(progress);
      return this.parts.builder.build(project, request, progress);
    });
  }

  private boot(project: string, bootable: Bootable, progress: Progress): Promise<boolean> {
    return inTurn(this.boots, 'boots', progress, () =>
      this.parts.cluster.boot({ ...bootable, project }, progress),
    );
  }
}

function inTurn<T>(slots: Slots, what: string, progress: Progress, work: () => Promise<T>) {
  if (slots.isFull) progress.log(`waiting for other ${what} to end`);
  return slots.run(progress.signal, work);
}
