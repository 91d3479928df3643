import type { Readable } from 'node:stream';
import { OffshootError, openReply, type OperationName } from '@offshoot/contracts';
import type { z } from 'zod';

/** For a long poll. Shorter than the NATS door's first resend, so that silence costs no second request. */
export const QUIET_WAIT_MS = 4000;

export type Headers = Record<string, string>;

/** Carries one attempt at a call, and returns the bytes of its reply. */
export interface Transport {
  send(name: OperationName, body: Buffer, headers: Headers, signal: AbortSignal): Promise<Buffer>;
  /** The bodies of a subject's messages, one `Buffer` each. */
  subscribe?(subject: string): Promise<Readable>;
  close(): Promise<void> | void;
}

/** Returns the result in a reply's bytes, or throws its error. */
export function decodeReply<Result extends z.ZodType>(
  bytes: Buffer,
  result: Result,
): z.output<Result> {
  try {
    return openReply(JSON.parse(bytes.toString()), result);
  } catch (cause) {
    if (cause instanceof OffshootError) throw cause;
    throw new OffshootError('internal', "the server's reply is not one of Offshoot's", { cause });
  }
}

/** Refuses a value that would not arrive as it was given. The message leaves the value out. */
export function headerValue(name: string, value: string): string {
  if (/^[!-~]([ -~]*[!-~])?$/.test(value)) return value;
  throw new OffshootError('invalid_request', `${name} must be printable ASCII, and not empty`);
}
