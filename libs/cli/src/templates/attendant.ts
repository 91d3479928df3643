import {
  OffshootError,
  type Client,
  type ImageReport,
  type Job,
  type JobEvent,
  type Template,
  type UploadSource,
} from '@offshoot/sdk';
import { Interrupted } from '../exit-codes';
import type { Bar } from '../progress/bars';
import { Display } from '../progress/display';
import { onEndingSignals } from '../signals';

export type Start = (options: { signal: AbortSignal }) => Promise<Job>;

/** Shows the events that every kind of job has. */
export function showEvent(display: Display, event: JobEvent, group = 'job'): void {
  if (event.type === 'log') display.line(event.line);
  if (event.type === 'output') display.output(event.text);
  if (event.type === 'dropped') display.line('(a part of the log is no longer kept)');
  if (event.type === 'progress') display.bars(group, event.tasks);
}

export function reportLine({ image, error, imported, booted, durationMs }: ImageReport): string {
  if (error) return `failed  ${image}: ${error.message.split('\n')[0]} (${error.code})`;
  const did = [...(imported ? ['imported'] : []), ...(booted ? ['booted'] : [])].join(' and ');
  return `ready   ${image}: ${did ? `${did} in ${(durationMs / 1000).toFixed(1)} s` : 'there already'}`;
}

export function throwIfFailed({ error }: Job): void {
  if (error) throw OffshootError.fromBody(error);
}

/** Sees uploads and jobs through on a user's behalf: shows their progress, and heeds Ctrl-C. */
export class Attendant {
  readonly display = new Display();
  /** Aborts at the first signal. */
  readonly signal: AbortSignal;
  /** Aborts at the second, which gives up on clearing up too. */
  private readonly impatience: AbortSignal;
  private readonly release: () => void;
  private lastUpload: Promise<unknown> = Promise.resolve();

  private constructor(readonly client: Client) {
    const [first, second] = [new AbortController(), new AbortController()];
    [this.signal, this.impatience] = [first.signal, second.signal];
    this.release = onEndingSignals((name) =>
      (first.signal.aborted ? second : first).abort(new Interrupted(name)),
    );
  }

  static async during<T>(client: Client, work: (attendant: Attendant) => Promise<T>): Promise<T> {
    const attendant = new Attendant(client);
    try {
      return await work(attendant);
    } finally {
      attendant.release();
      attendant.display.close();
    }
  }

  /** Stops waiting for local work at a signal. */
  interruptible<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const abort = () => reject(this.signal.reason as Error);
      if (this.signal.aborted) abort();
      this.signal.addEventListener('abort', abort);
      void work
        .then(resolve, reject)
        .finally(() => this.signal.removeEventListener('abort', abort));
    });
  }

  /** Uploads take turns, so that a layer which two images share is sent once. */
  upload(label: string, sources: UploadSource[]): Promise<void> {
    const upload = this.lastUpload.then(() => this.send(label, sources));
    // Its own caller gets the error.
    this.lastUpload = upload.catch(() => undefined);
    return upload;
  }

  /** Shows one bar for all that must be sent. */
  private async send(label: string, sources: UploadSource[]): Promise<void> {
    const sent = new Map<UploadSource, number>();
    const show = (state: Bar['state']) => {
      let [doneBytes, totalBytes] = [0, 0];
      for (const [{ sizeBytes }, sentBytes] of sent) {
        doneBytes += sentBytes;
        totalBytes += sizeBytes;
      }
      this.display.bars('upload', [{ id: label, label, state, doneBytes, totalBytes }]);
    };
    const onProgress = (source: UploadSource, sentBytes: number) => {
      sent.set(source, sentBytes);
      show('running');
    };
    try {
      await this.client.uploadMissing(sources, { signal: this.signal, onProgress });
      if (sent.size > 0) show('done');
    } finally {
      this.display.bars('upload', []);
    }
  }

  /** A first signal lets the call finish, since only its answer tells which job to cancel. */
  start(start: Start): Promise<Job> {
    this.signal.throwIfAborted();
    return start({ signal: this.impatience });
  }

  /** Returns the job once it has ended. If the following fails, the job goes on. */
  async follow(id: string, onReport?: (report: ImageReport) => void): Promise<Job> {
    try {
      for await (const event of this.client.followJob({ id }, { signal: this.signal })) {
        showEvent(this.display, event, `job ${id}`);
        if (event.type === 'report') onReport?.(event.report);
        if (event.type === 'end') return event.job;
      }
      throw new OffshootError('internal', `job ${id} has no end`);
    } finally {
      this.display.bars(`job ${id}`, []);
    }
  }

  /** Runs a job to its end, and throws its error. A signal cancels it. */
  async run(start: Start): Promise<Job> {
    const { id } = await this.start(start);
    const job = await this.follow(id).catch(async (error: unknown) => {
      if (this.signal.aborted) await this.cancel(id);
      else this.leave(id);
      throw error;
    });
    throwIfFailed(job);
    return job;
  }

  /** Runs a pull or a build. */
  async make(start: Start): Promise<Template> {
    const { id, template } = await this.run(start);
    if (!template) throw new OffshootError('internal', `job ${id} made no template`);
    return template;
  }

  /** Says how to come back to a job that goes on without us. */
  leave(id: string): void {
    this.display.line(
      `the job goes on: see \`offshoot job logs -f ${id}\` and \`offshoot job cancel ${id}\``,
    );
  }

  private async cancel(id: string): Promise<void> {
    this.display.line(`cancelling job ${id}`);
    await this.client
      .call('job.cancel', { id }, { signal: this.impatience })
      .catch(() => this.leave(id));
  }
}
