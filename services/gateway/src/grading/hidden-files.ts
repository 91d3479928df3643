import { PassThrough } from 'node:stream';
import {
  GRADER_PATH,
  hasCode,
  imageCacheCalls,
  OffshootError,
  uploadReadRoute,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { nameBytes, TAR_END, tarHeader, tarPadding } from '@offshoot/dockerfile';
import type { Kit } from '../kit';
import type { Throwaway } from '../throwaway/throwaway';
import { runTool } from '../throwaway/tool';
import { answerTo, refusal, unreachable } from '../upstream';

type Request = Pick<ParsedRequestOf<'sandbox.grade'>, 'archive' | 'files'>;

function* tarOf(files: NonNullable<Request['files']>): Generator<Buffer> {
  const mtimeSeconds = Math.floor(Date.now() / 1000);
  for (const { path, data, encoding, mode } of files) {
    const bytes = Buffer.from(data, encoding);
    yield tarHeader({
      type: 'file',
      name: nameBytes(path),
      mode,
      mtimeSeconds,
      sizeBytes: bytes.length,
    });
    yield* [bytes, tarPadding(bytes.length)];
  }
  yield TAR_END;
}

async function* uploaded(
  { bus, upstream }: Kit,
  project: string,
  digest: string,
): AsyncGenerator<Buffer> {
  const { url: origin } = await bus.call(imageCacheCalls.locate, {});
  const url = `${origin}${uploadReadRoute.path}?digest=${digest}`;
  const client = new PassThrough();
  try {
    const answer = await answerTo(upstream.request({ url, project, client }, 'GET').end());
    if (answer.statusCode !== 200) await refusal(answer);
    yield* answer as AsyncIterable<Buffer>;
  } catch (error) {
    throw error instanceof OffshootError ? error : unreachable(error);
  } finally {
    client.destroy();
  }
}

/** Fills `/grader` of a guest in which a grade has begun. */
export async function placeHiddenFiles(
  kit: Kit,
  guest: Throwaway,
  { archive, files }: Request,
  owner: string,
) {
  const unpack = (field: string, tar: AsyncIterable<Buffer> | Iterable<Buffer>) =>
    runTool(guest, ['unpack', GRADER_PATH, '--owner', owner], tar).catch((error: unknown) => {
      if (!hasCode(error, 'invalid_request')) throw error;
      const limit = "it must be a plain tar, and fit half of the guest's memory";
      throw new OffshootError('invalid_request', `${field}: ${error.message}; ${limit}`);
    });
  if (archive) await unpack('archive', uploaded(kit, guest.sandbox.project, archive));
  if (files?.length) await unpack('files', tarOf(files));
}
