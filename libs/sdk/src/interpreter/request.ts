import { request, type IncomingMessage } from 'node:http';
import { hasCode, INTERPRETER_PORT, OffshootError, type ErrorCode } from '@offshoot/contracts';
import * as z from 'zod';
import type { Client, StreamOptions } from '../types';
import { garbled } from './protocol';

const MAX_COMPLAINT_LENGTH = 500;
const CODES_BY_STATUS: Record<number, ErrorCode> = {
  400: 'invalid_request',
  404: 'not_found',
  413: 'too_large',
  422: 'invalid_request',
  429: 'limit_exceeded',
  501: 'unsupported',
  503: 'unavailable',
};

export interface Errand {
  method: 'GET' | 'POST' | 'DELETE';
  path: string;
  body?: object;
  /** A longer answer is `too_large`. */
  maxBytes: number;
}

async function refusal(response: IncomingMessage): Promise<OffshootError> {
  let said = '';
  for await (const text of response.setEncoding('utf8') as AsyncIterable<string>) {
    if ((said += text).length > MAX_COMPLAINT_LENGTH) break;
  }
  try {
    said = z.object({ message: z.string() }).parse(JSON.parse(said)).message;
  } catch {
    // It is plain text.
  }
  const { statusCode = 0 } = response;
  const message = `the interpreter answered ${statusCode}: ${said.slice(0, MAX_COMPLAINT_LENGTH).trim()}`;
  return new OffshootError(CODES_BY_STATUS[statusCode] ?? 'internal', message);
}

/**
 * Sends one HTTP request to the guest's interpreter, and yields the body of its answer. Only the
 * connecting is retried, so code never runs twice. The connection ends with the iteration.
 */
export async function* askInterpreter(
  client: Pick<Client, 'tunnel'>,
  id: string,
  { method, path, body, maxBytes }: Errand,
  options: StreamOptions,
): AsyncGenerator<Buffer, void> {
  const socket = await client
    .tunnel({ id, port: INTERPRETER_PORT, wait: false }, options)
    .catch((cause: unknown) => {
      if (!hasCode(cause, 'connection_refused')) throw cause;
      const message = `${id} runs no interpreter: after a disk-only pause, run start-interpreter; otherwise make the sandbox from the template "interpreter"`;
      throw new OffshootError('unsupported', message, { cause });
    });
  try {
    const response = await new Promise<IncomingMessage>((resolve, reject) => {
      const headers = { host: `localhost:${INTERPRETER_PORT}`, 'content-type': 'application/json' };
      request({ method, path, headers, createConnection: () => socket }, resolve)
        .on('error', reject)
        .on('close', () => reject(new Error('closed')))
        .end(body && JSON.stringify(body));
    });
    if ((response.statusCode ?? 0) >= 300) throw await refusal(response);
    let bytes = 0;
    for await (const chunk of response as AsyncIterable<Buffer>) {
      if ((bytes += chunk.length) > maxBytes) {
        throw new OffshootError('too_large', `the interpreter's answer is over ${maxBytes} bytes`);
      }
      yield chunk;
    }
  } catch (cause) {
    options.signal?.throwIfAborted();
    if (cause instanceof OffshootError) throw cause;
    if ((cause as NodeJS.ErrnoException).code?.startsWith('HPE_')) throw garbled(cause);
    const message = `the connection to the interpreter of ${id} broke, as it does at a pause; the code may have run`;
    throw new OffshootError('unavailable', message, { cause, retryable: false });
  } finally {
    socket.destroy();
  }
}
