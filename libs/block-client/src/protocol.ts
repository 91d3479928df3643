import * as z from 'zod';
import { BLOCKD_ERROR_CODES, BlockdError } from './errors';

export const PROTOCOL_VERSION = 1;

const replySchema = z.object({
  id: z.number().nullish(),
  result: z.unknown().optional(),
  error: z
    .object({
      code: z.enum(BLOCKD_ERROR_CODES),
      message: z.string(),
    })
    .optional(),
});

export type Reply = z.infer<typeof replySchema>;

/** Parses one line of blockd's output; undefined when it is not a reply. */
export function parseReply(line: string): Reply | undefined {
  try {
    return replySchema.parse(JSON.parse(line));
  } catch {
    // Callers report the line itself, which says more than the parser's complaint.
    return undefined;
  }
}

/** Returns a reply's result or throws its error. Results come from our own binary: trusted. */
export function resultOf<T>({ result, error }: Reply): T {
  if (error) throw new BlockdError(error.code, error.message);
  return result as T;
}
