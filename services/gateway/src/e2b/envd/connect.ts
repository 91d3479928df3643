import { once } from 'node:events';
import {
  decodeRequest,
  MAX_WAIT_MS,
  OffshootError,
  parseRequest,
  type ErrorCode,
} from '@offshoot/contracts';
import type { Request, Response } from 'express';
import type { z } from 'zod';
import { readBody } from '../../http-door';
import { sendJson, unsupported } from '../failures';
import type { Admitted } from '../parts';

/** One call's input for a command, in Base64. */
const MAX_MESSAGE_BYTES = 8 * 2 ** 20;
const HEAD_BYTES = 5;
const END_OF_STREAM = 2;
const UNARY = 'application/json';
const STREAM = 'application/connect+json';
/** The longest that a timer can wait. */
const MAX_TIMER_MS = 2 ** 31 - 1;

const CODES: Partial<Record<ErrorCode, [name: string, status: number]>> = {
  invalid_request: ['invalid_argument', 400],
  unauthenticated: ['unauthenticated', 401],
  permission_denied: ['permission_denied', 403],
  not_found: ['not_found', 404],
  already_exists: ['already_exists', 409],
  wrong_state: ['failed_precondition', 400],
  too_large: ['invalid_argument', 400],
  limit_exceeded: ['resource_exhausted', 429],
  quota_exceeded: ['resource_exhausted', 429],
  no_space: ['resource_exhausted', 429],
  unsupported: ['unimplemented', 501],
  unavailable: ['unavailable', 503],
  no_capacity: ['unavailable', 503],
  corrupt: ['data_loss', 500],
};

/** One call to a sandbox's commands or files. */
export interface Rpc extends Admitted {
  id: string;
  /** Only if the caller named one. */
  user: string | undefined;
  message: <Schema extends z.ZodType>(schema: Schema) => z.output<Schema>;
  timeoutMs: number | undefined;
  /** How long a stream may be silent. */
  waitMs: number;
}

/** A stream returns true if it ends because its time is up. */
export type Stream = AsyncGenerator<object, true | void>;
export type Method = ((rpc: Rpc) => Promise<object>) | { stream(rpc: Rpc): Stream };

const positive = (text = '') => (/^[1-9]\d{0,9}$/.test(text) ? Number(text) : undefined);

function frameOf(flags: number, message: object): Buffer {
  const frame = Buffer.from(' '.repeat(HEAD_BYTES) + JSON.stringify(message));
  frame.writeUInt8(flags);
  frame.writeUInt32BE(frame.length - HEAD_BYTES, 1);
  return frame;
}

/** A stream's request is exactly one frame. */
export function unframed(bytes: Buffer): Buffer {
  const isWhole = bytes.length >= HEAD_BYTES && bytes.readUInt32BE(1) === bytes.length - HEAD_BYTES;
  if (isWhole && bytes[0] === 0) return bytes.subarray(HEAD_BYTES);
  throw new OffshootError('invalid_request', 'the request must be one frame, not compressed');
}

function endStream(response: Response, error?: { code: string; message: string }): void {
  if (response.writableEnded) return;
  if (!response.headersSent) response.setHeader('content-type', STREAM);
  response.end(frameOf(END_OF_STREAM, { error }));
}

export function sendRpcFailure(response: Response, error: OffshootError): void {
  const [code, status] = CODES[error.code] ?? ['internal', 500];
  const body = { code, message: error.message };
  if (response.req.is(STREAM)) endStream(response, body);
  else sendJson(response, status, body);
}

async function pump(events: Stream, response: Response, timeoutMs = Infinity): Promise<void> {
  const closed = new AbortController();
  response.once('close', () => closed.abort());
  const expire = () =>
    endStream(response, { code: 'deadline_exceeded', message: `its ${timeoutMs} ms have passed` });
  const timer = timeoutMs <= MAX_TIMER_MS ? setTimeout(expire, timeoutMs) : undefined;
  response.setHeader('content-type', STREAM);
  try {
    for (
      let next = await events.next();
      !response.writableEnded && !response.destroyed;
      next = await events.next()
    ) {
      if (next.done) return next.value ? expire() : endStream(response);
      if (response.write(frameOf(0, next.value))) continue;
      // A client that has gone ends the wait, and then the loop.
      await once(response, 'drain', closed).catch(() => undefined);
    }
  } finally {
    clearTimeout(timer);
    await events.return();
  }
}

/** Serves one method in the Connect protocol, with its JSON codec. */
export async function serveRpc(
  method: Method,
  caller: Admitted & { id: string },
  request: Request,
  response: Response,
): Promise<void> {
  const isUnary = typeof method === 'function';
  const type = isUnary ? UNARY : STREAM;
  if (request.is(type) === false) throw unsupported('this content type', `send ${type}`);
  const bytes = Buffer.from(await readBody(request, response, MAX_MESSAGE_BYTES));
  const message = decodeRequest(isUnary ? bytes : unframed(bytes), MAX_MESSAGE_BYTES);
  const login = /^Basic +(\S+)$/i.exec(request.get('authorization') ?? '')?.[1];
  const timeoutMs = positive(request.get('connect-timeout-ms'));
  const rpc: Rpc = {
    ...caller,
    timeoutMs,
    user: login && Buffer.from(login, 'base64').toString().replace(/:.*/s, ''),
    message: (schema) => parseRequest(schema, message),
    waitMs: Math.min(MAX_WAIT_MS, 1000 * (positive(request.get('keepalive-ping-interval')) ?? 90)),
  };
  if (isUnary) return sendJson(response, 200, await method(rpc));
  return pump(method.stream(rpc), response, timeoutMs);
}
