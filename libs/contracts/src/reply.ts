import * as z from 'zod';
import { errorBody, OffshootError, type ErrorBody } from './errors';

/** The envelope of every reply, public or internal, on NATS or HTTP. */
export type Reply<Result = unknown> =
  { ok: true; result: Result } | { ok: false; error: ErrorBody };

const reply = z.discriminatedUnion('ok', [
  z.object({ ok: z.literal(true), result: z.unknown() }),
  z.object({ ok: z.literal(false), error: errorBody }),
]);

/** Returns a reply's result, or throws its error. */
export function openReply<Result extends z.ZodType>(
  body: unknown,
  result: Result,
): z.output<Result> {
  const opened = reply.parse(body);
  if (!opened.ok) throw OffshootError.fromBody(opened.error);
  return result.parse(opened.result);
}

/** The JSON of a page's items, which must fit one message. */
export const MAX_PAGE_BYTES = 768 * 1024;
