import * as z from 'zod';
import { AGENT_ERROR_CODES, GuestError } from './errors';
import { MAX_CHUNK_BYTES, operations, type Operation, type Result } from './operations';

const envelope = z.object({
  session: z.string(),
  id: z.int(),
  result: z.unknown().optional(),
  error: z.unknown().optional(),
});
const agentError = z.object({ code: z.enum(AGENT_ERROR_CODES), message: z.string().max(8192) });

export type Envelope = z.output<typeof envelope>;

/** The parameters that limit what a reply may carry. */
export interface ReplyLimits {
  length?: number;
  maxBytes?: number;
}

/** Undefined when the header names no request, so that nobody can be told. */
export function parseEnvelope(header: Buffer): Envelope | undefined {
  try {
    return envelope.safeParse(JSON.parse(header.toString())).data;
  } catch {
    // Not JSON: noise, like any other broken frame.
    return undefined;
  }
}

function payloadFits(op: Operation, limits: ReplyLimits, result: unknown, bytes: number): boolean {
  const most = limits.length ?? limits.maxBytes ?? MAX_CHUNK_BYTES;
  if (op === 'file.read' || op === 'tunnel.read') return bytes <= most;
  if (op !== 'command.start' && op !== 'command.read') return bytes === 0;
  const { stdout, stderr } = result as Result<'command.read'>;
  return stdout.length <= most && stderr.length <= most && stdout.length + stderr.length === bytes;
}

/** Checks a reply against the request that it answers; gives the result or the failure. */
export function checkReply(
  op: Operation,
  limits: ReplyLimits,
  reply: Envelope,
  payload: Buffer,
): object | GuestError {
  const invalid = (why: string, cause?: unknown) =>
    new GuestError('protocol', `the guest answered ${op} with ${why}`, { cause });
  if (reply.error !== undefined) {
    const { data, error } = agentError.safeParse(reply.error);
    return data ? new GuestError(data.code, data.message) : invalid('a malformed error', error);
  }
  const { data, error } = operations[op].result.safeParse(reply.result);
  if (!data) return invalid('a malformed result', error);
  if (!payloadFits(op, limits, data, payload.length)) return invalid('a payload of the wrong size');
  return { ...data, payload };
}
