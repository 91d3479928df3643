import { once } from 'node:events';
import { request, type IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import * as z from 'zod';

const MAX_REPLY_BYTES = 64 * 1024;
const MAX_FAULT_CHARS = 1000;

const fault = z.object({ fault_message: z.string() });

/** A client of Firecracker's HTTP API. Deadlines are the caller's. */
export class FirecrackerApi {
  constructor(private readonly connect: () => Promise<Socket>) {}

  /** Resolves with the reply's body. */
  async call(method: 'GET' | 'PUT' | 'PATCH', path: string, body?: object): Promise<string> {
    // A connection for each call costs microseconds, and leaves no state after a failed one.
    const socket = await this.connect();
    try {
      const sent = request({
        method,
        path,
        headers: body ? { 'content-type': 'application/json' } : {},
        createConnection: () => socket,
      });
      // An error after the reply's head reaches us through the reply.
      sent.on('error', () => undefined).end(body && JSON.stringify(body));
      const [reply] = (await once(sent, 'response')) as [IncomingMessage];
      const text = await readBounded(reply);
      if (reply.statusCode === 200 || reply.statusCode === 204) return text;
      throw new Error(`Firecracker refused ${method} ${path}: ${explain(text)}`);
    } finally {
      socket.destroy();
    }
  }
}

async function readBounded(reply: IncomingMessage): Promise<string> {
  let text = '';
  for await (const chunk of reply.setEncoding('latin1')) {
    text += chunk as string;
    if (text.length > MAX_REPLY_BYTES) throw new Error("Firecracker's reply is too long");
  }
  return text;
}

function explain(text: string): string {
  let message = text;
  try {
    message = fault.parse(JSON.parse(text)).fault_message;
  } catch {
    // Requests that never reach the API's handlers are refused in plain text.
  }
  return message.replace(/[^ -~]+/g, ' ').slice(0, MAX_FAULT_CHARS);
}
