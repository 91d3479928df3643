import { createReadStream } from 'node:fs';
import * as http from 'node:http';
import * as https from 'node:https';
import { pipeline, type Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, type BlobRef, type ErrorBody } from '@offshoot/contracts';
import { describeFile, type Origin } from './chunks';

const OUTAGE_MS = 180_000;
/** A connection that is silent for this long is given up, and another is tried. */
const SILENCE_MS = 20_000;
/** After an upload's last byte, image-cache copies it to the store, at this rate or better. */
const SLOWEST_STORE_BYTES_PER_MS = 5000;
const FIRST_PAUSE_MS = 20;
const LONGEST_PAUSE_MS = 1000;
const MAX_ERROR_BYTES = 16 * 1024;
/** Idle connections close before image-cache would close them. */
const AGENT = { keepAlive: true, noDelay: true, timeout: 50_000, maxFreeSockets: 32 };

interface Call {
  method: string;
  headers?: http.OutgoingHttpHeaders;
  body?: () => Readable;
  signal?: AbortSignal;
  silenceMs?: number;
}

/** Counts the failures since the last progress. */
interface Outage {
  sinceMs?: number;
  failures: number;
  /** Where the latest attempt went. */
  url?: string;
}

/** A node's side of image-cache's HTTP routes. It rides out an outage and a change of address. */
export class BlobClient {
  private readonly agents = { http: new http.Agent(AGENT), https: new https.Agent(AGENT) };
  private url: Promise<string> | undefined;

  constructor(
    private readonly options: {
      locate: () => Promise<string>;
      clusterToken: string;
      timeoutScale: number;
    },
  ) {}

  /** A transfer that breaks continues where it stopped. A blob that does not exist fails at once. */
  readonly origin: Origin = (...args) => this.read(...args);

  /** Resolves once the file is durable in the object store. One that is there is not sent again. */
  async upload(path: string): Promise<BlobRef> {
    const blob = await describeFile(path);
    const silenceMs = SILENCE_MS + blob.sizeBytes / SLOWEST_STORE_BYTES_PER_MS;
    const headers = { 'content-length': blob.sizeBytes };
    const body = () => createReadStream(path, { highWaterMark: 1024 * 1024 });
    for (const outage: Outage = { failures: 0 }; ;) {
      try {
        if ((await this.send(blob, outage, { method: 'HEAD' })).resume().statusCode === 200)
          return blob;
        const response = await this.send(blob, outage, { method: 'PUT', headers, body, silenceMs });
        if (response.statusCode !== 204) throw await refusal(response);
        response.resume();
        return blob;
      } catch (error) {
        await this.endure(error, outage);
      }
    }
  }

  /** Closes the connections. */
  close(): void {
    for (const agent of Object.values(this.agents)) agent.destroy();
  }

  private async *read(...[blob, offset, length, signal, fresh]: Parameters<Origin>) {
    const end = offset + length;
    let outage: Outage = { failures: 0 };
    for (let position = offset; position < end;) {
      try {
        const range = `${position}-${end - 1}`;
        const headers = { range: `bytes=${range}`, ...(fresh && { 'cache-control': 'no-cache' }) };
        const response = await this.send(blob, outage, { method: 'GET', headers, signal });
        if ((response.statusCode ?? 0) >= 300) throw await refusal(response);
        const { 'content-range': sent, 'content-length': sentBytes } = response.headers;
        if (sent !== `bytes ${range}/${blob.sizeBytes}` || Number(sentBytes) !== end - position) {
          response.destroy();
          throw new OffshootError('corrupt', `image-cache sent the wrong range of ${blob.digest}`);
        }
        for await (const piece of response as AsyncIterable<Buffer>) {
          position += piece.length;
          outage = { failures: 0, url: outage.url };
          yield piece;
        }
      } catch (error) {
        await this.endure(error, outage, signal);
      }
    }
  }

  /** Pauses before another attempt, or throws if there is to be none. */
  private async endure(error: unknown, outage: Outage, signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    // The file to upload is at fault, not the network.
    if (error instanceof Error && 'path' in error) throw error;
    this.url = undefined;
    // After a move, the refusal may be that of whoever has the old port now.
    if (error instanceof OffshootError && !error.retryable) {
      if ((await this.locate().catch(() => outage.url)) === outage.url) throw error;
    }
    outage.sinceMs ??= performance.now();
    const limitMs = OUTAGE_MS * this.options.timeoutScale;
    if (performance.now() - outage.sinceMs > limitMs) {
      const reason = error instanceof OffshootError ? error.message : 'it cannot be reached';
      const message = `image-cache has failed for ${Math.round(limitMs / 1000)} s: ${reason}`;
      throw new OffshootError('unavailable', message, { cause: error });
    }
    // Nodes that lost image-cache together do not come back together.
    const pauseMs = Math.min(LONGEST_PAUSE_MS, FIRST_PAUSE_MS * 2 ** outage.failures++);
    await sleep(pauseMs * (0.5 + Math.random() / 2), undefined, { signal });
  }

  private locate(): Promise<string> {
    return (this.url ??= this.options.locate());
  }

  private async send(blob: BlobRef, outage: Outage, call: Call): Promise<http.IncomingMessage> {
    const { clusterToken, timeoutScale } = this.options;
    const { method, body, signal, silenceMs = SILENCE_MS } = call;
    outage.url = await this.locate();
    const url = `${outage.url}/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`;
    const secure = url.startsWith('https:');
    return new Promise((resolve, reject) => {
      const request = (secure ? https : http).request(url, {
        method,
        headers: { ...call.headers, authorization: `Bearer ${clusterToken}` },
        agent: this.agents[secure ? 'https' : 'http'],
        timeout: Math.min(2 ** 31 - 1, Math.ceil(silenceMs * timeoutScale)),
        signal,
      });
      request.on('response', resolve).on('error', reject);
      request.on('timeout', () => request.destroy(new Error('image-cache fell silent')));
      if (body) pipeline(body(), request, (error) => error && reject(error));
      else request.end();
    });
  }
}

/** An answer that is not ours, from a proxy or from whoever has the port now, counts as an outage. */
async function refusal(response: http.IncomingMessage): Promise<Error> {
  let text = '';
  for await (const piece of response.setEncoding('utf8') as AsyncIterable<string>) {
    if ((text += piece).length > MAX_ERROR_BYTES) break;
  }
  try {
    return OffshootError.fromBody((JSON.parse(text) as { error: ErrorBody }).error);
  } catch (cause) {
    return new OffshootError('unavailable', `the answer was HTTP ${response.statusCode}`, {
      cause,
    });
  }
}
