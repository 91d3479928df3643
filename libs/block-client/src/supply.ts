import type { Interface } from 'node:readline';
import type { Writable } from 'node:stream';
import * as z from 'zod';
import type { BlobSupplier } from './blobs';

const MAX_MESSAGE_CHARS = 1000;

const notice = z.discriminatedUnion('op', [
  z.object({
    op: z.literal('supply'),
    id: z.number(),
    digest: z.string(),
    sizeBytes: z.number(),
    chunk: z.number(),
    damaged: z.boolean(),
  }),
  z.object({ op: z.literal('touched'), digest: z.string(), chunks: z.array(z.number()) }),
]);

/**
 * Acts on a line that a serving blockd printed, and gives what to write to its stdin, if anything.
 * blockd bounds the requests that it has open, and so what is buffered here.
 */
async function answerNotice(supplier: BlobSupplier, line: string): Promise<Buffer | null> {
  const asked = notice.parse(JSON.parse(line));
  if (asked.op === 'touched') {
    supplier.touched(asked.digest, asked.chunks);
    return null;
  }
  const { id, digest, sizeBytes, chunk, damaged } = asked;
  const header = (fields: object) => Buffer.from(`${JSON.stringify({ id, ...fields })}\n`);
  try {
    const bytes = await supplier.supply({ digest, sizeBytes }, chunk, damaged);
    return Buffer.concat([header({ bytes: bytes.length }), bytes]);
  } catch (error) {
    const message = error instanceof Error ? error.message : String(error);
    // Through UTF-8, because the cut may split a surrogate pair, which blockd would refuse.
    return header({ error: Buffer.from(message.slice(0, MAX_MESSAGE_CHARS)).toString() });
  }
}

/** Answers each of blockd's `notices` on `answers`. */
export function supply(
  supplier: BlobSupplier,
  notices: Interface,
  answers: Writable,
  onLog?: (line: string) => void,
): void {
  notices.on('line', (line) => {
    answerNotice(supplier, line).then(
      (answer) => answer && answers.write(answer),
      (error: unknown) => onLog?.(`cannot act on ${line.slice(0, 200)}: ${String(error)}`),
    );
  });
}
