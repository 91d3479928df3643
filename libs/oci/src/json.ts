import { excessOfJson, OffshootError, type ErrorCode } from '@offshoot/contracts';
import type { z } from 'zod';

const MAX_VALUES = 50_000;

/** Parses a document from outside. An error names `what` and the field, but quotes no value. */
export function parseJson<T>(
  bytes: Uint8Array,
  schema: z.ZodType<T>,
  what: string,
  code: ErrorCode = 'invalid_image',
): T {
  const excess = excessOfJson(bytes, MAX_VALUES);
  if (excess) throw new OffshootError(code, `${what} ${excess}`);
  // The decoder drops a byte order mark.
  const text = new TextDecoder().decode(bytes);
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    // The parser's own message quotes the text, which may hold a secret.
    const position = / at position (\d+)/.exec((error as Error).message)?.[1];
    const line = position ? ` (line ${text.slice(0, Number(position)).split('\n').length})` : '';
    throw new OffshootError(code, `${what} is not valid JSON in UTF-8${line}`);
  }
  const parsed = schema.safeParse(value);
  if (parsed.success) return parsed.data;
  const [issue] = parsed.error.issues;
  const field = issue?.path.length ? `${printable(issue.path.join('.'))}: ` : '';
  throw new OffshootError(code, `${what} is not valid: ${field}${issue?.message}`);
}

/** Text from outside, made fit for one line of a message. */
export function printable(text: string, maxLength = 200): string {
  const cut = text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
  return cut.replace(/[\p{Cc}\p{Cf}\p{Cs}]+/gu, ' ').trim();
}
