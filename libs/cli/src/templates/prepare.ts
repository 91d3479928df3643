import { DEFAULT_PREPARE_CONCURRENCY, MAX_REQUEST_BYTES, taggedName } from '@offshoot/contracts';
import { isLocalSource, parseReference } from '@offshoot/oci';
import { OffshootError, type ImageReport, type Job, type RequestOf } from '@offshoot/sdk';
import { reportLine, throwIfFailed, type Attendant } from './attendant';
import { batchesOf } from './image-list';
import { authsFor, localTemplate } from './sources';

export type PrepareOptions = Omit<RequestOf<'template.prepare'>, 'images' | 'auths'>;

/** Throws for what is neither a reference nor a template's name. */
function registryOf(image: string): string[] {
  try {
    return [parseReference(image).registry];
  } catch (error) {
    if (taggedName.safeParse(image).success) return [];
    throw error;
  }
}

function failure(image: string, thrown: unknown): ImageReport {
  const error =
    thrown instanceof OffshootError
      ? thrown
      : new OffshootError('invalid_request', (thrown as Error).message);
  const nothing = { imported: false, booted: false, templateId: null, durationMs: 0 };
  return { image, state: 'failed', ...nothing, error: error.toBody() };
}

/** Takes a list of any length through as many jobs as it needs, and keeps a report on each line. */
export class Preparation {
  private readonly reports = new Map<string, ImageReport>();
  /** What the platform is asked for, and the lines that stand for it. */
  private readonly asked = new Map<string, string[]>();
  /** How long each local image took to import, if it had to be. */
  private readonly importsMs = new Map<string, number>();
  private failures = 0;

  constructor(
    private readonly attendant: Attendant,
    private readonly images: string[],
    private readonly options: PrepareOptions,
  ) {}

  /** In the order of the list. */
  get results(): ImageReport[] {
    return this.images.flatMap((image) => this.reports.get(image) ?? []);
  }

  async run(): Promise<void> {
    const { attendant } = this;
    this.showTotal();
    for (const request of await this.requests()) {
      const { id } = await this.start(request);
      const job = await attendant
        .follow(id, (report) => this.enterAll(report))
        .catch((error: unknown) => {
          attendant.leave(id);
          throw error;
        });
      const { total = 0, succeeded = 0, failed = 0 } = job.images ?? {};
      if (succeeded + failed < total) throwIfFailed(job);
    }
    attendant.display.bars('total', []);
    attendant.display.line(`${this.reports.size - this.failures} ready, ${this.failures} failed`);
  }

  /** Starts every job, and waits for none. */
  async detach(): Promise<Job[]> {
    const jobs: Job[] = [];
    for (const request of await this.requests()) jobs.push(await this.start(request));
    return jobs;
  }

  private start(request: RequestOf<'template.prepare'>): Promise<Job> {
    const { attendant } = this;
    return attendant.start((options) =>
      attendant.client.call('template.prepare', request, options),
    );
  }

  /** Pulls the local images, and fails the lines that can be no image. */
  private async requests(): Promise<RequestOf<'template.prepare'>[]> {
    const registries = new Set<string>();
    const queue = this.images.values();
    const worker = async () => {
      for (const image of queue) {
        try {
          const isLocal = isLocalSource(image);
          if (!isLocal) for (const registry of registryOf(image)) registries.add(registry);
          const name = isLocal ? await this.pullLocal(image) : image;
          this.asked.set(name, [...(this.asked.get(name) ?? []), image]);
        } catch (error) {
          this.attendant.signal.throwIfAborted();
          this.enter(failure(image, error));
        }
      }
    };
    const { concurrency = DEFAULT_PREPARE_CONCURRENCY } = this.options;
    // After a signal, each worker has its own job to cancel.
    for (const outcome of await Promise.allSettled(Array.from({ length: concurrency }, worker))) {
      if (outcome.status === 'rejected') throw outcome.reason;
    }
    const rest = { ...this.options, auths: await authsFor(this.attendant, registries) };
    const room = MAX_REQUEST_BYTES - Buffer.byteLength(JSON.stringify({ ...rest, images: [] }));
    return batchesOf([...this.asked.keys()], room).map((images) => ({ ...rest, images }));
  }

  private async pullLocal(image: string): Promise<string> {
    const startedMs = performance.now();
    const { template, imported } = await localTemplate(this.attendant, image, this.options.diskMib);
    if (imported) this.importsMs.set(image, Math.round(performance.now() - startedMs));
    return template.name;
  }

  private enterAll(report: ImageReport): void {
    for (const image of this.asked.get(report.image) ?? []) {
      const imported = report.imported || this.importsMs.has(image);
      const durationMs = report.durationMs + (this.importsMs.get(image) ?? 0);
      this.enter({ ...report, image, imported, durationMs });
    }
  }

  private enter(report: ImageReport): void {
    this.reports.set(report.image, report);
    if (report.error) this.failures++;
    this.attendant.display.line(reportLine(report));
    this.showTotal();
  }

  private showTotal(): void {
    const [doneBytes, totalBytes] = [this.reports.size, this.images.length];
    const text = `${doneBytes} / ${totalBytes}${this.failures > 0 ? `, ${this.failures} failed` : ''}`;
    const bar = {
      id: 'total',
      label: 'images',
      state: 'running',
      doneBytes,
      totalBytes,
      text,
    } as const;
    this.attendant.display.bars('total', [bar]);
  }
}
