import { on } from 'node:events';
import { PassThrough, type Readable } from 'node:stream';
import { createGunzip } from 'node:zlib';
import { Busboy, type BusboyHeaders } from '@fastify/busboy';
import { OffshootError, type FileEntry } from '@offshoot/contracts';
import type { Request, Response } from 'express';
import { unsupported } from '../failures';
import { writeFile, type GuestFile } from '../guest-files';
import type { Admitted, E2bParts } from '../parts';
import { METADATA_PREFIX, metadataOf } from './entries';

const METADATA_HEADER = 'x-metadata-';
const MAX_METADATA_BYTES = 4096;

const invalid = (message: string) => new OffshootError('invalid_request', message);
const unreadable = (error: Error) =>
  error instanceof OffshootError ? error : invalid(`the body cannot be read: ${error.message}`);

/** Its failure waits until somebody reads it. */
const patientStream = () => new PassThrough().on('error', () => undefined);

function decoded(request: Request): Readable {
  const coding = request.get('content-encoding')?.toLowerCase() ?? 'identity';
  if (coding === 'identity') return request;
  if (coding === 'gzip') {
    const body = patientStream();
    const gunzip = createGunzip().on('error', (cause) => body.destroy(unreadable(cause)));
    return request.pipe(gunzip).pipe(body);
  }
  throw unsupported(
    `Content-Encoding ${JSON.stringify(coding)}`,
    'send gzip, or the file as it is',
  );
}

/** The parser may end a part that was cut short, so one ends only when more of the form has come. */
function partsOf(body: Readable, headers: Request['headers']) {
  const form = new Busboy({
    headers: headers as BusboyHeaders,
    preservePath: true,
    isPartAFile: () => true,
  });
  let last: { bytes: PassThrough; confirm(): void } | undefined;
  form.on('file', (field, part, name) => {
    last?.confirm();
    const bytes = patientStream();
    const confirmed = new Promise<void>((confirm) => (last = { bytes, confirm }));
    part
      .on('error', (cause: Error) => bytes.destroy(unreadable(cause)))
      .pipe(bytes, { end: false });
    part.once('end', () => void confirmed.then(() => bytes.end()));
    form.emit('part', field, bytes, name);
  });
  form.on('error', (cause) => last?.bytes.destroy(unreadable(cause as Error)));
  form.once('finish', () => last?.confirm());
  const parts = on(form, 'part', { close: ['finish'] });
  body.on('error', (error) => form.emit('error', error)).pipe(form);
  return parts as AsyncIterable<[field: string, bytes: Readable, name?: string]>;
}

/** The files of an upload, each of which must be read before the next comes. */
export async function* filesIn(
  body: Readable,
  headers: Request['headers'],
): AsyncGenerator<{ name?: string; body: Readable }, void, void> {
  if (!/^multipart\/form-data\b/i.test(headers['content-type'] ?? '')) {
    return yield { body };
  }
  try {
    for await (const [field, part, name] of partsOf(body, headers)) {
      if (field !== 'file')
        throw invalid(`a part must be named "file", not ${JSON.stringify(field)}`);
      // A form's file names have just these three escapes.
      yield { name: name?.replace(/%(22|0D|0A)/g, decodeURIComponent), body: part };
    }
  } catch (error) {
    throw unreadable(error as Error);
  }
}

function attributesIn({ headers }: Request): Record<string, string> {
  const pairs = Object.entries(headers)
    .filter(([name]) => name.startsWith(METADATA_HEADER))
    .map(
      ([name, value]) =>
        [METADATA_PREFIX + name.slice(METADATA_HEADER.length), String(value)] as const,
    );
  if (pairs.flat().join('').length <= MAX_METADATA_BYTES) return Object.fromEntries(pairs);
  throw invalid(`metadata holds at most ${MAX_METADATA_BYTES} bytes`);
}

/** `POST /files`. Metadata replaces what a file had. */
export async function receiveFiles(
  parts: E2bParts,
  asked: Admitted & { request: Request; response: Response },
  { path, ...place }: Omit<GuestFile, 'path'> & { path?: string },
) {
  const wanted = attributesIn(asked.request);
  const written: FileEntry[] = [];
  for await (const { name, body } of filesIn(decoded(asked.request), asked.request.headers)) {
    const file = { ...place, path: path || (name ?? '') };
    if (file.path === '') throw invalid('a file needs a path, in the query or as its name');
    if (path && written.length > 0) throw invalid('with "path", an upload has one file');
    const entry = await writeFile(parts, asked, file, body);
    const stale = Object.keys(metadataOf(entry) ?? {}).map(
      (key) => [METADATA_PREFIX + key, null] as const,
    );
    const attributes = { ...Object.fromEntries(stale), ...wanted };
    const isAsWanted = Object.keys(attributes).length === 0;
    written.push(isAsWanted ? entry : await asked.call('file.change', { ...file, attributes }));
  }
  if (written.length === 0) throw invalid('the upload has no file');
  return written.map((each) => ({
    name: each.name,
    path: each.path,
    type: 'file',
    metadata: metadataOf(each),
  }));
}
