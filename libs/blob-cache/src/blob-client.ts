import { createReadStream } from 'node:fs';
import * as http from 'node:http';
import * as https from 'node:https';
import { pipeline, type Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, type BlobRef, type ErrorBody } from '@offshoot/contracts';
import { currentTraceparent } from '@offshoot/telemetry';
import { BlobServers, type Locate } from './blob-servers';
import { describeFile, type Origin } from './chunks';

const OUTAGE_MS = 180_000;
/** A connection that is silent for this long is given up, and another is tried. */
const SILENCE_MS = 20_000;
/** With another replica to turn to, one that is silent for this long must show that it is alive. */
const SUSPICION_MS = 1500;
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
  /** The servers that have failed since the last pause. */
  tried: Set<string>;
}

const noOutage = (url?: string): Outage => ({ failures: 0, url, tried: new Set() });

export interface BlobClientOptions {
  locate: Locate;
  clusterToken: string;
  timeoutScale: number;
  /** How long calls may fail, or a server be silent, before it is an error. Three minutes unless given. */
  outageMs?: number;
  /** Who serves the blobs, for error messages. */
  name?: string;
}

/**
 * A node's side of image-cache's HTTP routes. It rides out an outage and a change of address, and
 * turns from a replica that fails to the next.
 */
export class BlobClient {
  private readonly agents = { http: new http.Agent(AGENT), https: new https.Agent(AGENT) };
  private readonly servers: BlobServers;
  private readonly outageMs: number;
  private readonly name: string;

  constructor(private readonly options: BlobClientOptions) {
    this.servers = new BlobServers(options.locate, options.timeoutScale);
    this.outageMs = options.outageMs ?? OUTAGE_MS;
    this.name = options.name ?? 'image-cache';
  }

  /** A transfer that breaks continues where it stopped. A blob that does not exist fails at once. */
  readonly origin: Origin = (...args) => this.read(...args);

  /** Whether the server has all of it. For image-cache, that means in the object store. */
  has(blob: BlobRef, signal?: AbortSignal): Promise<boolean> {
    return this.persist((outage) => this.head(blob, outage, signal), signal);
  }

  /** Resolves once the file is durable in the object store. One that is there is not sent again. */
  async upload(path: string): Promise<BlobRef> {
    const blob = await describeFile(path);
    const silenceMs = SILENCE_MS + blob.sizeBytes / SLOWEST_STORE_BYTES_PER_MS;
    const headers = { 'content-length': blob.sizeBytes };
    const body = () => createReadStream(path, { highWaterMark: 1024 * 1024 });
    await this.persist(async (outage) => {
      if (await this.head(blob, outage)) return;
      const response = await this.send(blob, outage, { method: 'PUT', headers, body, silenceMs });
      if (response.statusCode !== 204) throw await refusal(response);
      response.resume();
    });
    return blob;
  }

  /** Closes the connections. */
  close(): void {
    for (const agent of Object.values(this.agents)) agent.destroy();
  }

  private async *read(...[blob, offset, length, signal, fresh]: Parameters<Origin>) {
    const end = offset + length;
    let outage = noOutage();
    for (let position = offset; position < end;) {
      try {
        const range = `${position}-${end - 1}`;
        const headers = { range: `bytes=${range}`, ...(fresh && { 'cache-control': 'no-cache' }) };
        const response = await this.send(blob, outage, { method: 'GET', headers, signal });
        if ((response.statusCode ?? 0) >= 300) throw await refusal(response);
        const { 'content-range': sent, 'content-length': sentBytes } = response.headers;
        if (sent !== `bytes ${range}/${blob.sizeBytes}` || Number(sentBytes) !== end - position) {
          response.destroy();
          throw new OffshootError('corrupt', `${this.name} sent the wrong range of ${blob.digest}`);
        }
        for await (const piece of response as AsyncIterable<Buffer>) {
          position += piece.length;
          outage = noOutage(outage.url);
          yield piece;
        }
      } catch (error) {
        await this.endure(error, outage, signal);
      }
    }
  }

  private async head(blob: BlobRef, outage: Outage, signal?: AbortSignal): Promise<boolean> {
    const { statusCode } = (await this.send(blob, outage, { method: 'HEAD', signal })).resume();
    if (statusCode === 200 || statusCode === 404) return statusCode === 200;
    throw statusCode === 401
      ? new OffshootError('unauthenticated', 'the cluster token is wrong')
      : new OffshootError('unavailable', `the answer was HTTP ${statusCode}`);
  }

  private async persist<T>(attempt: (outage: Outage) => Promise<T>, signal?: AbortSignal) {
    for (const outage = noOutage(); ;) {
      try {
        return await attempt(outage);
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
    const { url, tried } = outage;
    if (error instanceof OffshootError && !error.retryable) {
      // After a move, the refusal may be that of whoever has the old port now.
      await this.servers.renewIfPossible();
      if (url === undefined || this.servers.has(url)) throw error;
    }
    outage.sinceMs ??= performance.now();
    const limitMs = this.outageMs * this.options.timeoutScale;
    if (performance.now() - outage.sinceMs >= limitMs) {
      const reason = error instanceof OffshootError ? error.message : 'it cannot be reached';
      const message = `${this.name} has failed for ${Math.round(limitMs / 1000)} s: ${reason}`;
      throw new OffshootError('unavailable', message, { cause: error });
    }
    if (url !== undefined) {
      if (!(error instanceof OffshootError)) this.servers.shun(url);
      if (tried.add(url).size < this.servers.count) return;
    }
    tried.clear();
    // Nodes that lost image-cache together do not come back together.
    const pauseMs = Math.min(LONGEST_PAUSE_MS, FIRST_PAUSE_MS * 2 ** outage.failures++);
    await sleep(pauseMs * (0.5 + Math.random() / 2), undefined, { signal });
    // With NATS away the answer takes long, and the servers that are known may be back before it.
    if (url !== undefined) await Promise.race([this.servers.renewIfPossible(), sleep(pauseMs)]);
  }

  private async send(blob: BlobRef, outage: Outage, call: Call): Promise<http.IncomingMessage> {
    const { clusterToken } = this.options;
    const { method, body, signal, silenceMs = Math.min(SILENCE_MS, this.outageMs) } = call;
    outage.url = undefined;
    const ranked = await this.servers.rank(blob.digest);
    const url = (outage.url = ranked.find((each) => !outage.tried.has(each)) ?? ranked[0]);
    if (url === undefined) throw new OffshootError('unavailable', 'no replica is running');
    return new Promise((resolve, reject) => {
      const target = `${url}/v1/blobs/${blob.digest}?size=${blob.sizeBytes}`;
      const traceparent = currentTraceparent();
      const headers = {
        ...call.headers,
        ...(traceparent && { traceparent }),
        authorization: `Bearer ${clusterToken}`,
      };
      const request = this.request(target, silenceMs, { method, headers, signal });
      request.on('response', resolve).on('error', reject);
      if (this.servers.count > 1) this.watch(url, request);
      if (body) pipeline(body(), request, (error) => error && reject(error));
      else request.end();
    });
  }

  /** Silence may be the object store's, which no other replica would cure. A health check tells. */
  private watch(url: string, request: http.ClientRequest): void {
    let heardBytes = 0;
    const timer = setInterval(() => {
      const before = heardBytes;
      heardBytes = request.socket?.bytesRead ?? 0;
      if (before > 0 && heardBytes > before) return;
      this.request(`${url}/healthz`, SUSPICION_MS)
        .on('response', (response) => response.resume())
        .on('error', (error) => request.destroy(error))
        .end();
    }, SUSPICION_MS * this.options.timeoutScale);
    request.once('close', () => clearInterval(timer));
  }

  private request(url: string, silenceMs: number, options: http.RequestOptions = {}) {
    const secure = url.startsWith('https:');
    const request = (secure ? https : http).request(url, {
      ...options,
      agent: this.agents[secure ? 'https' : 'http'],
      timeout: Math.min(2 ** 31 - 1, Math.ceil(silenceMs * this.options.timeoutScale)),
    });
    return request.on('timeout', () => request.destroy(new Error(`${this.name} fell silent`)));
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
