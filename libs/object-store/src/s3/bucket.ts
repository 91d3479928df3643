import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { S3 } from '@aws-sdk/client-s3';
import { OffshootError } from '@offshoot/contracts';
import { explain } from './failures';

export interface Patience {
  connectMs: number;
  /** For a connection on which no byte moves, before an answer or within a body. */
  silenceMs: number;
  attempts: number;
  /** The longest wait before the second attempt. It doubles for each later one. */
  backOffMs: number;
}

/** Rides out a second or two of trouble. A longer outage is the caller's to wait for. */
export const PATIENCE: Patience = {
  connectMs: 5000,
  silenceMs: 15_000,
  attempts: 5,
  backOffMs: 200,
};

export interface BucketOptions extends Patience {
  name: string;
  endpoint?: string;
  region: string;
  credentials?: { accessKeyId: string; secretAccessKey: string; sessionToken?: string };
}

export const checksumOf = (bytes: Uint8Array): string =>
  createHash('sha256').update(bytes).digest('base64');

/** The way to one bucket: its connections, deadlines and retries. */
export class Bucket {
  readonly name: string;
  /** For messages. */
  readonly place: string;
  readonly #options: BucketOptions;
  #client?: Promise<S3>;

  constructor(options: BucketOptions) {
    this.#options = options;
    this.name = options.name;
    this.place = `s3://${options.name} at ${options.endpoint ?? `AWS ${options.region}`}`;
  }

  /**
   * Runs a request, again where that may help. The SDK's own retries end with an answer's headers;
   * these also cover what `request` does with the body.
   */
  async ask<T>(request: (s3: S3) => Promise<T>, signal?: AbortSignal): Promise<T> {
    const s3 = await (this.#client ??= connect(this.#options));
    const startMs = performance.now();
    for (let attempt = 1; ; attempt++) {
      signal?.throwIfAborted();
      try {
        return await request(s3);
      } catch (error) {
        await this.beforeRetry(error, attempt, startMs, signal);
      }
    }
  }

  /** Throws unless another attempt should follow. Slow failures get fewer than quick ones. */
  async beforeRetry(error: unknown, attempt: number, startMs: number, signal?: AbortSignal) {
    signal?.throwIfAborted();
    if (error instanceof OffshootError) throw error;
    const { attempts, backOffMs, silenceMs } = this.#options;
    const { failure, again } = explain(error, this.place);
    const spent = attempt > 1 && performance.now() - startMs > 2 * silenceMs;
    if (!again || attempt >= attempts || spent) throw failure;
    await sleep(Math.random() * backOffMs * 2 ** (attempt - 1), undefined, { signal });
  }
}

/** The SDK is loaded here, so that a service with a folder for its store never pays for it. */
async function connect(options: BucketOptions): Promise<S3> {
  const { endpoint, region, credentials, connectMs, silenceMs } = options;
  // Its notice about releases that we do not use would break the log's one object a line.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  const { S3 } = await import('@aws-sdk/client-s3');
  // Callers bound their own requests. A queue for sockets would count against `connectMs`.
  const agent = { keepAlive: true, maxSockets: Infinity };
  return new S3({
    endpoint,
    region,
    credentials,
    forcePathStyle: endpoint !== undefined,
    ignoreConfiguredEndpointUrls: true,
    defaultsMode: 'standard',
    maxAttempts: 1,
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    expectContinueHeader: false,
    requestHandler: {
      connectionTimeout: connectMs,
      socketTimeout: silenceMs,
      httpAgent: agent,
      httpsAgent: agent,
    },
  });
}
