import type { Readable } from 'node:stream';
import { json } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import {
  fileEntry,
  OffshootError,
  openReply,
  type FileEntry,
  type RequestOf,
} from '@offshoot/contracts';
import type { Request, Response } from 'express';
import { sendJson } from './failures';
import type { Admitted, Call, E2bParts } from './parts';

/** The protocol has no pages, so a listing is held whole. */
const MAX_LISTED = 100_000;

export interface GuestFile {
  id: string;
  path: string;
  user?: string;
}

type Asked = Admitted & { request: Request; response: Response };

function queryOf({ user, ...fields }: GuestFile & { offset?: string }): string {
  return `?${new URLSearchParams({ ...fields, ...(user !== undefined && { user }) }).toString()}`;
}

export async function listAll(call: Call, request: RequestOf<'file.list'>): Promise<FileEntry[]> {
  const all: FileEntry[] = [];
  for (let after: string | undefined; all.length <= MAX_LISTED;) {
    const { entries, next } = await call('file.list', { ...request, after });
    all.push(...entries);
    if (next === null || entries.length === 0) return all;
    after = next;
  }
  throw new OffshootError('too_large', `a listing has at most ${MAX_LISTED} entries`);
}

export function writeFile(
  { transfers }: E2bParts,
  { principal, response: client }: Asked,
  file: GuestFile,
  body: Readable,
): Promise<FileEntry> {
  return transfers.upload(
    'upload',
    { principal, client, body, query: queryOf(file) },
    async (answer) => openReply(await json(answer), fileEntry),
  );
}

async function* firstOf(bytes: number, source: AsyncIterable<Buffer>) {
  for await (const piece of source) {
    yield piece.subarray(0, bytes);
    if ((bytes -= piece.length) <= 0) return;
  }
  throw new OffshootError('wrong_state', 'the file shrank as it was read');
}

/** Serves one range, if that is what was asked for, and else the whole file. */
export async function sendFile(
  { transfers }: E2bParts,
  asked: Asked,
  file: GuestFile,
): Promise<void> {
  const { principal, call, request, response } = asked;
  const size =
    request.get('range') && (await call('file.stat', { ...file, follow: true })).sizeBytes;
  const ranges = size ? request.range(size) : undefined;
  if (ranges === -1) {
    response.set('content-range', `bytes */${size}`);
    return sendJson(response, 416, { code: 416, message: `the file has ${size} bytes` });
  }
  const range =
    ranges !== -2 && ranges?.type === 'bytes' && ranges.length === 1 ? ranges[0] : undefined;
  const query = queryOf({ ...file, offset: `${range?.start ?? 0}` });
  await transfers.download({ principal, query, client: response }, async (answer) => {
    // The bytes are a guest's, and a browser must not run them as a page of this origin.
    response.attachment(file.path).type('application/octet-stream');
    response.set({ 'x-content-type-options': 'nosniff', 'accept-ranges': 'bytes' });
    if (range)
      response.status(206).set('content-range', `bytes ${range.start}-${range.end}/${size}`);
    const body = range ? firstOf(range.end - range.start + 1, answer) : answer;
    // Either side may hang up. The broken connection is all that the other can be told.
    await pipeline(body, response).catch(() => undefined);
  });
}
