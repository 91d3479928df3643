import { logFailure } from '@offshoot/bus';
import {
  bootableOf,
  mibOf,
  OffshootError,
  pinnedReference,
  type Bootable,
  type ImageReport,
  type ParsedRequestOf,
  type Template,
} from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';
import type { Logger } from '@offshoot/telemetry';
import type { Importer } from '../import';
import { showBoot, type Progress, type Task } from '../progress';
import type { Cluster, Entry } from './cluster';
import type { JobProgress } from './order';
import { cut } from './transcript';

const MAX_MESSAGE_LENGTH = 1000;

type Request = ParsedRequestOf<'template.prepare'>;

export interface Steps {
  import: Importer['import'];
  assemble(project: string, text: string, progress: Progress): Promise<boolean>;
  boot(project: string, bootable: Bootable, progress: Progress): Promise<boolean>;
  findImage: Cluster['findImage'];
  register(entry: Entry): Promise<Template>;
  log: Logger;
}

/** Works through the images that have no report yet. It throws at the end if any has failed. */
export async function prepare(
  steps: Steps,
  project: string,
  request: Request,
  progress: JobProgress & Progress,
): Promise<void> {
  const images = new Set(request.images);
  const reported = new Set(progress.reports().map(({ image }) => image));
  const queue = [...images].filter((image) => !reported.has(image)).entries();
  const worker = async () => {
    for (const [index, image] of queue) {
      const id = `image ${index}`;
      const own = images.size === 1 ? progress : asOneTask(id, image, progress);
      const report = await prepareOne(steps, project, image, request, own);
      progress.dropTask(id);
      // An image that the abort cut off has not failed: the next run begins it again.
      if (progress.signal.aborted && report.error) return;
      progress.report(report);
    }
  };
  await Promise.all(Array.from({ length: request.concurrency }, worker));
  if (progress.reports().length < images.size) progress.signal.throwIfAborted();

  const failed = progress.reports().filter(({ error }) => error !== null);
  const [first] = failed;
  if (!first?.error) return;
  const many = `${failed.length} of ${images.size} images failed; the first is ${first.image}: `;
  throw OffshootError.fromBody({
    code: first.error.code,
    message: `${images.size > 1 ? many : ''}${first.error.message}`,
    retryable: failed.some(({ error }) => error?.retryable),
  });
}

async function prepareOne(
  steps: Steps,
  project: string,
  text: string,
  request: Request,
  progress: Progress,
): Promise<ImageReport> {
  const startedMs = performance.now();
  const report: ImageReport = {
    image: text,
    state: 'succeeded',
    imported: false,
    booted: false,
    templateId: null,
    error: null,
    durationMs: 0,
  };
  try {
    const { image, sizes, template, imported } = await obtain(
      steps,
      project,
      text,
      request,
      progress,
    );
    Object.assign(report, { imported, templateId: template.id });
    if (request.boot) {
      const bootable = bootableOf(image, request, sizes);
      report.booted = await showBoot(progress, () => steps.boot(project, bootable, progress));
    }
  } catch (thrown) {
    const { signal } = progress;
    const error = logFailure(
      steps.log,
      'prepare',
      signal.aborted ? signal.reason : thrown,
    ).toBody();
    report.state = 'failed';
    report.error = { ...error, message: cut(error.message, MAX_MESSAGE_LENGTH) };
  }
  return { ...report, durationMs: Math.round(performance.now() - startedMs) };
}

/** As a create does, it imports what is new, and what was converted for a larger disk. */
async function obtain(
  steps: Steps,
  project: string,
  text: string,
  { diskMib, auths }: Request,
  progress: Progress,
) {
  // The look-up would assemble it too, but with nothing to show.
  const assembled = await steps.assemble(project, text, progress);
  const found = await steps.findImage(project, text, progress);
  if (found) {
    const fits = (diskMib ?? Infinity) >= mibOf(found.image.diskBytes);
    const isFromRegistry = found.template.name.includes('/');
    if (fits || !isFromRegistry) return { ...found, imported: assembled };
  }
  const reference = found?.template.name ?? parseReference(text).canonical;
  const source = { reference: pinnedReference(reference, found?.image) };
  const imported = await steps.import(project, source, { diskMib, auths }, progress);
  const { start = null, ready = null } = found?.image ?? {};
  const entry = { image: { ...imported, start, ready }, sizes: found?.sizes ?? {} };
  const names = { project, names: [reference], source: reference };
  const template = await steps.register({ ...entry, ...names });
  return { ...entry, template, imported: true };
}

/** Shows one image among many as one bar, and says which image each line of the log is about. */
function asOneTask(id: string, image: string, progress: Progress): Progress {
  const layers = new Map<string, Task>();
  const show = (label: string, doneBytes: number, totalBytes: number | null) =>
    progress.task({ id, label, state: 'running', doneBytes, totalBytes });
  show(image, 0, null);
  return {
    signal: progress.signal,
    keep: (blobs) => progress.keep(blobs),
    log: (line) => progress.log(line.includes(image) ? line : `${image}: ${line}`),
    output: (text) => progress.output(text),
    task(task) {
      if (task.id === 'boot') return show(`boot ${image}`, 0, null);
      // A task whose size is known only at its end would make the bar jump about.
      if (!layers.has(task.id) && (task.totalBytes === null || task.state !== 'running')) return;
      layers.set(task.id, task);
      let [doneBytes, totalBytes] = [0, 0];
      for (const layer of layers.values()) {
        doneBytes += layer.doneBytes;
        totalBytes += layer.totalBytes ?? layer.doneBytes;
      }
      show(image, doneBytes, totalBytes || null);
    },
  };
}
