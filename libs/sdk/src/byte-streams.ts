import { PassThrough, Readable, type Duplex } from 'node:stream';
import {
  fileEntry,
  streamRoutes,
  TUNNEL_PROTOCOL,
  upload as uploadResult,
  type FileEntry,
  type Upload,
} from '@offshoot/contracts';
import type { z } from 'zod';
import type { HttpDoor } from './http-door';
import { decodeReply, type Headers } from './transport';
import type { FileRef, UploadSource } from './types';

/** What one attempt at a stream route needs. */
export interface Attempt {
  door: HttpDoor;
  headers: Headers;
  signal: AbortSignal;
}

function withQuery(path: string, fields: Record<string, string | number | undefined>): string {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) {
    if (value !== undefined) query.set(name, String(value));
  }
  return `${path}?${query.toString()}`;
}

export async function download(
  { door, headers, signal }: Attempt,
  file: FileRef & { offset?: number },
): Promise<Readable> {
  const path = withQuery(streamRoutes.download.path, { ...file });
  const { request, answer } = door.open('GET', path, headers, signal);
  request.end();
  const { response } = await answer;
  if (response.statusCode !== 200) return door.refusal(response);
  const content = new PassThrough();
  response.on('error', (error) => content.destroy(door.broken(error)));
  content.on('close', () => response.complete || response.destroy());
  return response.pipe(content);
}

export function upload(
  attempt: Attempt,
  file: FileRef & { mode?: number },
  content: Uint8Array | string | AsyncIterable<Uint8Array>,
): Promise<FileEntry> {
  const mode = file.mode?.toString(8).padStart(3, '0');
  const path = withQuery(streamRoutes.upload.path, { ...file, mode });
  return put(attempt, path, content, fileEntry);
}

export function uploadByDigest(
  attempt: Attempt,
  { digest, sizeBytes }: UploadSource,
  content: AsyncIterable<Uint8Array>,
): Promise<Upload> {
  const path = withQuery(streamRoutes.uploadByDigest.path, { digest });
  const headers = { ...attempt.headers, 'Content-Length': String(sizeBytes) };
  return put({ ...attempt, headers }, path, content, uploadResult);
}

async function put<Result extends z.ZodType>(
  { door, headers, signal }: Attempt,
  path: string,
  content: Uint8Array | string | AsyncIterable<Uint8Array>,
  result: Result,
): Promise<z.output<Result>> {
  const binary = { ...headers, 'Content-Type': 'application/octet-stream' };
  const { request, answer } = door.open('PUT', path, binary, signal);
  const source = isWhole(content) ? undefined : Readable.from(content, { objectMode: false });
  const sourceFailed = new Promise<never>((_, reject) => source?.on('error', reject));
  if (source) source.pipe(request);
  else request.end(content);
  try {
    const { response } = await Promise.race([answer, sourceFailed]);
    return decodeReply(await door.readReply(response), result);
  } catch (error) {
    // The server keeps the old file when a body is cut off.
    request.destroy();
    source?.destroy();
    throw error;
  }
}

export const isWhole = (content: unknown): content is Uint8Array | string =>
  typeof content === 'string' || content instanceof Uint8Array;

export async function tunnel(
  { door, headers, signal }: Attempt,
  target: { id: string; port: number },
): Promise<Duplex> {
  const path = withQuery(streamRoutes.tunnel.path, target);
  const upgrade = { ...headers, Connection: 'Upgrade', Upgrade: TUNNEL_PROTOCOL };
  const { request, answer } = door.open('GET', path, upgrade, signal);
  request.end();
  const { response, socket } = await answer;
  if (!socket) return door.refusal(response);
  socket.allowHalfOpen = true;
  return socket;
}
