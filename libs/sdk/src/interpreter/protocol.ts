import { OffshootError } from '@offshoot/contracts';
import * as z from 'zod';

/** A line holds a whole result, such as a chart. */
export const MAX_LINE_BYTES = 32 * 2 ** 20;
const NEWLINE = 0x0a;

export const codeContext = z.object({ id: z.string(), language: z.string(), cwd: z.string() });
export type CodeContext = z.infer<typeof codeContext>;

const form = z.string().optional();
const structure = z.unknown().optional();
const forms = z.object({
  text: form,
  html: form,
  markdown: form,
  latex: form,
  javascript: form,
  svg: form,
  png: form,
  jpeg: form,
  pdf: form,
  json: structure,
  data: structure,
  chart: structure,
  extra: structure,
});

/** A value that the code displayed, in each form that it has. `data` is a table, by column. */
export type CodeResult = Omit<z.infer<typeof forms>, 'png' | 'jpeg' | 'pdf'> & {
  png?: Buffer;
  jpeg?: Buffer;
  pdf?: Buffer;
  /** It is the value of the last expression. */
  isMain: boolean;
};

const codeError = z.object({ name: z.string(), value: z.string(), traceback: z.string() });
export type CodeError = z.infer<typeof codeError>;

export type CodeEvent =
  | { type: 'stdout' | 'stderr'; text: string }
  | { type: 'result'; result: CodeResult }
  | { type: 'error'; error: CodeError };

export interface Execution {
  stdout: string;
  stderr: string;
  results: CodeResult[];
  /** The value of the last expression, as text. */
  text: string | undefined;
  /** What the code raised. */
  error: CodeError | null;
}

export const garbled = (cause?: unknown) =>
  new OffshootError('corrupt', "the answer on the interpreter's port is not an interpreter's", {
    cause,
  });

function resultOf(fields: Record<string, unknown>): CodeResult {
  const present = Object.entries(fields).filter(([, value]) => value !== null);
  const { png, jpeg, pdf, ...rest } = forms.parse(Object.fromEntries(present));
  const binary = Object.entries({ png, jpeg, pdf }).flatMap(([name, base64]) =>
    base64 === undefined ? [] : [[name, Buffer.from(base64, 'base64')] as const],
  );
  return { ...rest, ...Object.fromEntries(binary), isMain: fields.is_main_result === true };
}

const anyLine = z.looseObject({ type: z.string() });

/** Undefined for a line that says nothing of the code, such as a keepalive. */
function eventOf(line: Buffer): CodeEvent | undefined {
  try {
    const fields = anyLine.parse(JSON.parse(line.toString()));
    const { type } = fields;
    if (type === 'stdout' || type === 'stderr')
      return { type, text: z.string().parse(fields.text) };
    if (type === 'result') return { type, result: resultOf(fields) };
    return type === 'error' ? { type, error: codeError.parse(fields) } : undefined;
  } catch (cause) {
    throw garbled(cause);
  }
}

async function* linesOf(body: AsyncIterable<Buffer> | Iterable<Buffer>): AsyncGenerator<Buffer> {
  let held: Buffer[] = [];
  let heldBytes = 0;
  for await (let chunk of body) {
    for (;;) {
      const end = chunk.indexOf(NEWLINE);
      const piece = end < 0 ? chunk : chunk.subarray(0, end);
      if ((heldBytes += piece.length) > MAX_LINE_BYTES) {
        throw new OffshootError(
          'too_large',
          `one output of the code is over ${MAX_LINE_BYTES} bytes`,
        );
      }
      held.push(piece);
      if (end < 0) break;
      yield Buffer.concat(held);
      [held, heldBytes, chunk] = [[], 0, chunk.subarray(end + 1)];
    }
  }
  yield Buffer.concat(held);
}

/** Reads the body of `/execute`: one JSON object a line, from a guest, and so not to be trusted. */
export async function* codeEvents(
  body: AsyncIterable<Buffer> | Iterable<Buffer>,
): AsyncGenerator<CodeEvent, void> {
  for await (const line of linesOf(body)) {
    const event = line.length > 0 ? eventOf(line) : undefined;
    if (event) yield event;
  }
}
