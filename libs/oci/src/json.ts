import { OffshootError, type ErrorCode } from '@offshoot/contracts';
import type { z } from 'zod';

/** Parses a document from outside. An error names `what` and the field, but quotes no value. */
export function parseJson<T>(
  bytes: Uint8Array,
  schema: z.ZodType<T>,
  what: string,
  code: ErrorCode = 'invalid_image',
): T {
  let value: unknown;
  try {
    // The decoder drops a byte order mark.
    value = JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    // The parser's own message quotes the text, which may hold a secret.
    throw new OffshootError(code, `${what} is not valid JSON in UTF-8`);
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
