import { hasCode, OffshootError } from '@offshoot/contracts';
import {
  digestOf,
  MAX_MANIFEST_BYTES,
  MEDIA_TYPES,
  parseJson,
  parseManifest,
  printable,
  wrongSize,
} from '@offshoot/oci';
import { untilAborted } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import * as z from 'zod';
import type { Login } from './login';
import { MinimumRate } from './minimum-rate';
import { Attempts, passingFailure, type Caller, type Pace } from './patience';
import { readDocument } from './read-document';
import type { Registry } from './registry';
import type { Response } from './transport';

const ACCEPT = [
  MEDIA_TYPES.index,
  MEDIA_TYPES.dockerList,
  MEDIA_TYPES.manifest,
  MEDIA_TYPES.dockerManifest,
  '*/*',
].join(', ');
const MAX_ERROR_BYTES = 64 * 1024;
/** The first request learns how to log in, the second may carry a revoked token, the third not. */
const MAX_LOGIN_ROUNDS = 3;
/** A download that gets this far between two breaks is worth continuing for ever. */
const PROGRESS_BYTES = 64 * 1024;
const SIGNED_URL_TTL_MS = 10 * 60_000;

const errorAnswer = z.object({ errors: z.array(z.object({ message: z.string() })) });

export interface RemoteBlob {
  digest: string;
  size: number;
}

/** One repository of a registry, as seen with one set of credentials. */
export class Repository {
  private readonly signedUrls = new LRUCache<string, URL>({ max: 256, ttl: SIGNED_URL_TTL_MS });

  constructor(
    private readonly registry: Registry,
    private readonly name: string,
    private readonly login: Login,
  ) {}

  /** By a tag, or by a digest, which is then checked. */
  async manifest(version: string, caller: Caller): Promise<Buffer> {
    const isDigest = version.includes(':');
    const image = `${this.registry.name}/${this.name}${isDigest ? '@' : ':'}${version}`;
    const what = `the manifest of ${image}`;
    const pace = this.registry.paces.pull;
    for (const attempts = new Attempts(pace, this.registry.name, caller); ;) {
      await attempts.begin();
      try {
        const response = await this.get(
          `manifests/${version}`,
          { accept: ACCEPT },
          `the image ${image}`,
          pace,
          caller,
        );
        const bytes = await readDocument(response, MAX_MANIFEST_BYTES, what);
        const expected = isDigest ? version : response.header('docker-content-digest');
        if (!expected?.startsWith('sha256:') || expected === digestOf(bytes)) return bytes;
        // Schema 1 has a digest of another kind, and its own refusal says more.
        parseManifest(bytes, what);
        throw new OffshootError(
          'invalid_image',
          `${what} has the digest ${digestOf(bytes)}, and should have ${printable(expected)}`,
        );
      } catch (error) {
        await attempts.failed(error);
      }
    }
  }

  /** A blob from `offset` to its end. The caller checks the digest. */
  download(blob: RemoteBlob, caller: Caller, offset = 0): AsyncGenerator<Uint8Array> {
    return this.stream(blob, offset, blob.size, 'pull', caller);
  }

  /** Exactly that range, and never more over the network. */
  read(
    blob: RemoteBlob,
    offset: number,
    length: number,
    caller: Caller,
  ): AsyncGenerator<Uint8Array> {
    return this.stream(blob, offset, offset + length, 'read', caller);
  }

  /** A transfer that breaks goes on from where it was. */
  private async *stream(
    blob: RemoteBlob,
    start: number,
    end: number,
    purpose: 'pull' | 'read',
    caller: Caller,
  ) {
    const what = `the blob ${blob.digest} of ${this.registry.name}/${this.name}`;
    const pace = this.registry.paces[purpose];
    const attempts = new Attempts(pace, this.registry.name, caller);
    const rate = new MinimumRate(this.registry.rateWindowMs);
    for (let position = start; position < end;) {
      await attempts.begin();
      const from = position;
      let response: Response | undefined;
      try {
        const isWhole = from === 0 && end === blob.size;
        const headers: Record<string, string> = isWhole
          ? {}
          : { range: `bytes=${from}-${end - 1}` };
        response = await this.getBlob(blob, headers, what, pace, caller);
        let at = startOf(response, blob, from, what);
        if (response.status === 200 && purpose === 'read' && end - start < blob.size) {
          throw new OffshootError(
            'unsupported',
            `${response.url.host} ignores range requests, which an overlaybd image needs`,
          );
        }
        for await (const chunk of rate.watch(response.body, response.url.host)) {
          const piece = chunk.subarray(Math.max(0, position - at), end - at);
          at += chunk.length;
          if (at > blob.size) throw wrongSize(what, at, blob.size);
          position += piece.length;
          if (piece.length > 0) yield piece;
          if (at > end) return;
        }
        if (position < end)
          throw new OffshootError('unavailable', `${response.url.host} ended its answer early`);
      } catch (error) {
        if (position - from >= PROGRESS_BYTES) attempts.progressed();
        const isCut = position > start && hasCode(error, 'unavailable') && response;
        const cut = () =>
          `${what} is truncated after ${position} of ${blob.size} bytes: ${(error as Error).message}`;
        await attempts.failed(
          isCut && error.retryable ? new OffshootError('unavailable', cut()) : error,
        );
      } finally {
        response?.close();
      }
    }
  }

  /** Goes straight to where the registry last redirected, for as long as that works. */
  private async getBlob(
    blob: RemoteBlob,
    headers: Record<string, string>,
    what: string,
    pace: Pace,
    caller: Caller,
  ): Promise<Response> {
    const url = this.signedUrls.get(blob.digest);
    if (url) {
      // Whatever is wrong with that address, the registry has the last word.
      const response = await this.registry.transport
        .send({ url, headers, signal: caller.signal })
        .catch(() => undefined);
      if (response?.status === 200 || response?.status === 206) return response;
      response?.close();
      this.signedUrls.delete(blob.digest);
    }
    return this.get(`blobs/${blob.digest}`, headers, what, pace, caller, (signed) =>
      this.signedUrls.set(blob.digest, signed),
    );
  }

  /** One try, with its logins. Resolves with status 200 or 206. */
  private async get(
    path: string,
    headers: Record<string, string>,
    what: string,
    pace: Pace,
    { signal }: Caller,
    onRedirect?: (url: URL) => void,
  ): Promise<Response> {
    const { registry, login } = this;
    const url = new URL(`${this.name}/${path}`, await untilAborted(registry.base(), signal));
    for (let round = 1; ; round++) {
      const authorization = await untilAborted(login.authorization(), signal);
      const response = await registry.transport
        .send({ url, headers, authorization, signal })
        .catch((error: unknown) => {
          registry.forgetProtocol();
          throw error;
        });
      pace.hasAnswered = true;
      const { status } = response;
      const isHome = response.url.origin === url.origin;
      if (status === 200 || status === 206) {
        pace.served();
        if (!isHome) onRedirect?.(response.url);
        return response;
      }
      const complaint = await complaintOf(response);
      const detail =
        isHome && complaint ? ` (${printable(login.redact(complaint, authorization))})` : '';
      // Only the registry itself may ask for a login.
      if (isHome && status === 401) login.challenged(response, authorization);
      if (isHome && status === 401 && round < MAX_LOGIN_ROUNDS) continue;
      if (isHome && (status === 401 || status === 403)) throw login.refused(detail);
      if (status === 404) throw new OffshootError('not_found', `${what} does not exist${detail}`);
      if (status === 416)
        throw new OffshootError(
          'invalid_image',
          `${what} is truncated: it is shorter than its manifest says`,
        );
      if (status === 400) registry.forgetProtocol();
      // A signed URL may have expired on the way, and the next try gets another.
      const message = `${response.url.host} answered with status ${status} for ${what}${detail}`;
      throw (
        passingFailure(response, detail) ??
        new OffshootError('unavailable', message, { retryable: !isHome })
      );
    }
  }
}

/** Where in the blob an answer's body starts: at `from`, or before it. */
function startOf(response: Response, blob: RemoteBlob, from: number, what: string): number {
  const [, start, total] =
    response.status === 200
      ? ['', '0', response.header('content-length')]
      : (/^bytes (\d+)-\d+\/(?:(\d+)|\*)$/i.exec(response.header('content-range') ?? '') ?? []);
  if (total !== undefined && Number(total) !== blob.size)
    throw wrongSize(what, Number(total), blob.size);
  if (response.status === 200 || Number(start) === from) return Number(start);
  throw new OffshootError('unavailable', `${response.url.host} sent the wrong range of ${what}`);
}

/** Reads and closes a failure. Only a registry's own form of error is worth quoting. */
async function complaintOf(response: Response): Promise<string | undefined> {
  try {
    return parseJson(await readDocument(response, MAX_ERROR_BYTES, ''), errorAnswer, '').errors[0]
      ?.message;
  } catch {
    // The status says enough.
    return undefined;
  }
}
