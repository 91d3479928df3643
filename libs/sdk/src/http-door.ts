import http, { type ClientRequest, type IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import { OffshootError, routeOf, type OperationName } from '@offshoot/contracts';
import { isTlsRefusal } from '@offshoot/tls';
import * as z from 'zod';
import { BrokenConnection } from './retry';
import { decodeReply, type Headers, type Transport } from './transport';

const CONNECT_TIMEOUT_MS = 10_000;
/** Under the gateway's own limit, so that it rarely closes a connection just as we reuse it. */
const IDLE_TIMEOUT_MS = 30_000;
const MAX_REPLY_BYTES = 16 * 1024 * 1024;
const PROXY_FAILURES = [502, 503, 504];

export interface Answer {
  response: IncomingMessage;
  /** The connection, if the server agreed to upgrade it. */
  socket?: Duplex;
}

/** The gateway's HTTP side. It avoids `fetch`, which gives up on a reply after five minutes. */
export class HttpDoor implements Transport {
  private constructor(
    private readonly url: URL,
    private readonly agent: http.Agent,
  ) {}

  static async at(address: string, ca?: string): Promise<HttpDoor> {
    const url = URL.canParse(address) ? new URL(address) : undefined;
    if (!url || !['http:', 'https:'].includes(url.protocol)) {
      throw new OffshootError('invalid_request', `"${address}" is not an http: or https: URL`);
    }
    if (ca !== undefined && url.protocol === 'http:') {
      throw new OffshootError('invalid_request', `"ca" is given, but "${address}" is not https:`);
    }
    const { Agent } = url.protocol === 'https:' ? await import('node:https') : http;
    return new HttpDoor(
      url,
      new Agent({ keepAlive: true, noDelay: true, timeout: IDLE_TIMEOUT_MS, ca }),
    );
  }

  async send(name: OperationName, body: Buffer, headers: Headers, signal: AbortSignal) {
    const json = { ...headers, 'Content-Type': 'application/json' };
    const { request, answer } = this.open('POST', routeOf(name), json, signal);
    request.end(body);
    return this.readReply((await answer).response);
  }

  /** Starts a request, whose body the caller writes and ends. */
  open(method: string, path: string, headers: Headers, signal: AbortSignal) {
    const request: ClientRequest = http.request(this.url.origin, {
      method,
      path: this.url.pathname.replace(/\/+$/, '') + path,
      headers,
      agent: this.agent,
      signal,
    });
    let connected = false;
    request.once('socket', (socket) => {
      connected = !socket.connecting;
      if (connected) return;
      const timer = setTimeout(() => request.destroy(new Error('timed out')), CONNECT_TIMEOUT_MS);
      socket.once('close', () => clearTimeout(timer));
      socket.once(this.url.protocol === 'https:' ? 'secureConnect' : 'connect', () => {
        connected = true;
        clearTimeout(timer);
        // A long call may be silent for hours: only probes notice that the server's host is gone.
        socket.setKeepAlive(true, IDLE_TIMEOUT_MS);
      });
    });
    const answer = new Promise<Answer>((resolve, reject) => {
      request.on('response', (response) => resolve({ response }));
      request.on('upgrade', (response, socket, early) => {
        if (early.length > 0) socket.unshift(early);
        resolve({ response, socket: socket.setTimeout(0) });
      });
      request.on('error', (error) => reject(connected ? this.broken(error) : this.absent(error)));
    });
    return { request, answer };
  }

  /** Reads a body that should be a reply envelope. */
  async readReply(response: IncomingMessage): Promise<Buffer> {
    if (!response.headers['content-type']?.startsWith('application/json')) {
      response.destroy();
      const status = response.statusCode ?? 0;
      throw new OffshootError(
        PROXY_FAILURES.includes(status) ? 'unavailable' : 'internal',
        `${this.url.origin} answered with status ${status}, and not as Offshoot does`,
      );
    }
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of this.body(response)) {
      size += chunk.length;
      if (size > MAX_REPLY_BYTES) {
        throw new OffshootError('too_large', `the reply is over ${MAX_REPLY_BYTES} bytes`);
      }
      chunks.push(chunk);
    }
    return Buffer.concat(chunks);
  }

  /** Throws the error in a response that is not the one hoped for. */
  async refusal(response: IncomingMessage): Promise<never> {
    return decodeReply(await this.readReply(response), z.never());
  }

  async *body(response: IncomingMessage): AsyncGenerator<Buffer> {
    try {
      yield* response as AsyncIterable<Buffer>;
    } catch (error) {
      throw this.broken(error as Error);
    }
  }

  close(): void {
    this.agent.destroy();
  }

  broken(error: Error): OffshootError {
    const message = `the connection to ${this.url.origin} broke (${error.message})`;
    const cause = new BrokenConnection(error.message, { cause: error });
    return new OffshootError('unavailable', message, { cause });
  }

  private absent(cause: NodeJS.ErrnoException): OffshootError {
    if (isTlsRefusal(cause)) {
      const reason = cause.code === 'EPROTO' ? 'it does not speak TLS' : cause.message;
      const hint = /ISSUER|SIGNATURE|SELF_SIGNED/.test(cause.code ?? '')
        ? '; for a private CA, set NODE_EXTRA_CA_CERTS'
        : '';
      const message = `cannot trust ${this.url.origin}: ${reason}${hint}`;
      return new OffshootError('unavailable', message, { cause, retryable: false });
    }
    const message = `cannot reach ${this.url.origin} (${cause.code ?? cause.message})`;
    return new OffshootError('unavailable', message, { cause });
  }
}
