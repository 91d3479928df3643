import { createHash } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import * as http from 'node:http';
import * as https from 'node:https';
import { OffshootError } from '@offshoot/contracts';
import { MAX_CONTEXT_BYTES, quoted } from '@offshoot/dockerfile';
import { fencedOff, type Fence } from '../fence';
import { readFile, type FileNode } from './file-tree';
import { isLinkLocal } from './link-local';
import type { Spool } from './spool';

const MAX_REDIRECTS = 10;
const SILENCE_MS = 60_000;
const REDIRECTS = [301, 302, 303, 307, 308];

/** A URL's password and query may be secrets, so the message has neither. */
function failure({ origin, pathname }: URL, problem: string, cause?: unknown) {
  if (cause instanceof OffshootError) return cause;
  const reason = cause instanceof Error ? `: ${cause.message || cause.name}` : '';
  return new OffshootError('build_failed', `${quoted(origin + pathname)} ${problem}${reason}`);
}

interface Bounds {
  signal: AbortSignal;
  fence?: Fence;
}

async function get(url: URL, { signal, fence }: Bounds): Promise<http.IncomingMessage> {
  const addresses = await lookup(url.hostname.replace(/^\[|\]$/g, ''), { all: true });
  if (addresses.some(({ address }) => isLinkLocal(address))) {
    throw failure(url, 'is on a link-local or metadata address, which ADD does not fetch from');
  }
  if (fence && !addresses.every(({ address }) => fence.allows(address))) {
    throw new OffshootError('build_failed', fencedOff(url.hostname).message);
  }
  return new Promise((resolve, reject) => {
    const options: http.RequestOptions & { autoSelectFamily: true } = {
      agent: false,
      // Some servers refuse a request that has none.
      headers: { 'user-agent': 'offshoot' },
      signal,
      timeout: SILENCE_MS,
      // The addresses that were checked, and no second answer from the name's server.
      autoSelectFamily: true,
      lookup: (_name, _options, answer) => answer(null, addresses),
    };
    const request = (url.protocol === 'https:' ? https : http).get(url, options, resolve);
    request.on('timeout', () => request.destroy(new Error('it fell silent'))).on('error', reject);
  });
}

async function follow(first: URL, bounds: Bounds): Promise<http.IncomingMessage> {
  for (let url = first, hops = 0; hops <= MAX_REDIRECTS; hops++) {
    const response = await get(url, bounds);
    const { statusCode = 0, headers } = response;
    if (statusCode === 200) return response;
    response.destroy();
    if (!REDIRECTS.includes(statusCode) || !headers.location) {
      throw failure(url, `answered with HTTP ${statusCode}`);
    }
    url = new URL(headers.location, url);
    if (!/^https?:$/.test(url.protocol)) throw failure(first, 'redirects away from http and https');
  }
  throw failure(first, `redirects more than ${MAX_REDIRECTS} times`);
}

/** Fetches the file that an ADD names. Whatever its server does wrong is the step's failure. */
export async function download(
  source: { url: string; checksum: string | undefined },
  { spool, ...bounds }: Bounds & { spool: Spool },
): Promise<FileNode> {
  const url = new URL(source.url);
  const response = await follow(url, bounds).catch((cause: unknown) => {
    throw failure(url, 'could not be fetched', cause);
  });
  const [algorithm = 'sha256'] = source.checksum?.split(':') ?? [];
  const [sha256, checked] = [createHash('sha256'), createHash(algorithm)];
  let sizeBytes = 0;
  const expect = (bytes: number) => {
    if (bytes <= MAX_CONTEXT_BYTES) return;
    throw new OffshootError(
      'too_large',
      `a download holds at most ${MAX_CONTEXT_BYTES / 2 ** 30} GiB`,
    );
  };
  async function* body() {
    try {
      for await (const piece of response as AsyncIterable<Buffer>) {
        expect((sizeBytes += piece.length));
        for (const hash of source.checksum ? [sha256, checked] : [sha256]) hash.update(piece);
        yield piece;
      }
    } catch (cause) {
      throw failure(url, 'was cut short', cause);
    }
  }

  try {
    const announcedBytes = Number(response.headers['content-length'] ?? 0);
    expect(announcedBytes);
    spool.expect(announcedBytes);
    const path = await spool.keep(body());
    const actual = `${algorithm}:${checked.digest('hex')}`;
    if (source.checksum && actual !== source.checksum) {
      throw failure(url, `has the checksum ${actual}, not ${source.checksum}`);
    }
    const modifiedMs = Date.parse(response.headers['last-modified'] ?? '') || 0;
    return {
      header: { type: 'file', mode: 0o600, sizeBytes, mtimeSeconds: Math.floor(modifiedMs / 1000) },
      content: { sha256: sha256.digest('hex'), read: () => readFile(path) },
    };
  } finally {
    response.destroy();
  }
}
