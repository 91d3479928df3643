import type { z } from 'zod';
import { OffshootError } from './errors';
import { excessOfJson } from './json-limits';

/** Leaves room under NATS's 1 MiB for headers and for what the gateway adds. */
export const MAX_REQUEST_BYTES = 768 * 1024;
/** The longest `argv`, and room for what goes with it. */
const MAX_REQUEST_VALUES = 70_000;
const MAX_PROBLEMS_SHOWN = 5;
const MAX_PROBLEM_LENGTH = 300;

/** It drops a byte order mark, and throws on bytes that are not UTF-8. */
const utf8 = new TextDecoder('utf-8', { fatal: true });

export const requestTooLarge = (maxBytes = MAX_REQUEST_BYTES) =>
  new OffshootError('too_large', `a request holds at most ${maxBytes} bytes`);

/** Reads a request's JSON. An empty body is `{}`. */
export function decodeRequest(bytes: Uint8Array, maxBytes = MAX_REQUEST_BYTES): unknown {
  if (bytes.length > maxBytes) throw requestTooLarge(maxBytes);
  const excess = excessOfJson(bytes, MAX_REQUEST_VALUES);
  if (excess) throw new OffshootError('invalid_request', `the request ${excess}`);
  try {
    return bytes.length === 0 ? {} : JSON.parse(utf8.decode(bytes));
  } catch (error) {
    const { message } = error as Error;
    throw new OffshootError('invalid_request', `the request is not valid JSON: ${message}`);
  }
}

function describe(issue: z.core.$ZodIssue): string {
  const at = (...more: string[]) => [...issue.path, ...more].join('.');
  if (issue.code === 'unrecognized_keys') {
    return `unknown field ${issue.keys.map((key) => JSON.stringify(at(key))).join(', ')}`;
  }
  if (issue.code === 'invalid_key') return `${at()}: as a name, ${issue.issues[0]?.message}`;
  return issue.path.length > 0 ? `${at()}: ${issue.message}` : issue.message;
}

/** Checks input against a schema, and names each field that is wrong. */
export function parseRequest<Schema extends z.ZodType>(
  schema: Schema,
  input: unknown,
): z.output<Schema> {
  const parsed = schema.safeParse(input);
  if (parsed.success) return parsed.data;
  const problems = parsed.error.issues
    .slice(0, MAX_PROBLEMS_SHOWN)
    .map((issue) => describe(issue).slice(0, MAX_PROBLEM_LENGTH));
  throw new OffshootError('invalid_request', problems.join('; '));
}

/** Checks a URL's query against a schema. A repeated parameter is refused, not resolved. */
export function parseQuery<Schema extends z.ZodType>(
  schema: Schema,
  url: string,
): z.output<Schema> {
  const query = new URLSearchParams(url.includes('?') ? url.slice(url.indexOf('?')) : '');
  const repeated = [...query.keys()].find((name) => query.getAll(name).length > 1);
  if (repeated !== undefined) {
    throw new OffshootError('invalid_request', `${JSON.stringify(repeated)} is given twice`);
  }
  return parseRequest(schema, Object.fromEntries(query));
}
