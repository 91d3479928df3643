import { randomBytes } from 'node:crypto';
import type { Duplex } from 'node:stream';
import * as z from 'zod';
import { GuestError } from './errors';
import { encodeFrame, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES, type Frame } from './frame';
import { Inbound } from './inbound';
import { operations, type Operation, type Params, type Reply } from './operations';
import { checkReply, parseEnvelope, type ReplyLimits } from './reply';

const DEFAULT_DEADLINE_MS = 60_000;
const MAX_TIMER_MS = 2 ** 31 - 1;
const MAX_KEY_LENGTH = 512;
/** Beyond these, calls are refused. */
const MAX_PENDING = 4096;
const MAX_PENDING_BYTES = 128 * 1024 * 1024;
/** Beyond these, calls wait their turn. The agent accepts more than both. */
const MAX_IN_FLIGHT = 1024;
const MAX_IN_FLIGHT_PAYLOAD_BYTES = 8 * 1024 * 1024;
const MAX_BACKOFF_MS = 200;
const NO_BYTES = Buffer.alloc(0);

export interface CallOptions {
  payload?: Buffer;
  /** Calls of one operation with one key run once, and all get the first one's reply. */
  key?: string;
  /** Default: 60 s plus the parameters' `waitMs`. */
  deadlineMs?: number;
}

interface Request {
  id: number;
  op: Operation;
  limits: ReplyLimits;
  /** Passes a suspension, the queue and back-pressure. */
  urgent: boolean;
  header: () => Buffer;
  payload: Buffer;
  bytes: number;
  deadlineMs: number;
  remainingMs: number;
  clock?: { timer: NodeJS.Timeout; startedMs: number };
  resolve: (reply: object) => void;
  reject: (error: GuestError) => void;
}

/**
 * The host's side of one guest's channel. It connects on first use; when the stream is lost it
 * reconnects and resends whatever is unanswered, until each request's deadline.
 */
export class GuestClient {
  readonly #connect: () => Promise<Duplex>;
  readonly #defaultDeadlineMs: number;
  readonly #session = randomBytes(8).toString('hex');
  readonly #inbound = new Inbound();
  readonly #pending = new Map<number, Request>();
  /** The pending requests that the current stream has not carried, oldest first. */
  #unsent = new Set<Request>();
  #pendingBytes = 0;
  #inFlightPayloadBytes = 0;
  #nextId = 1;
  #stream: Duplex | undefined;
  #connecting = false;
  #backoff: NodeJS.Timeout | undefined;
  #failures = 0;
  #lastFailure: unknown;
  #suspended = false;
  #halted = false;
  #closedReason: string | undefined;

  /** `timeoutScale` multiplies the default deadline, for very slow machines. */
  constructor(connect: () => Promise<Duplex>, timeoutScale = 1) {
    this.#connect = connect;
    this.#defaultDeadlineMs = DEFAULT_DEADLINE_MS * timeoutScale;
  }

  /** Runs one operation. Rejects only with a GuestError. Concurrent calls run in any order. */
  call<Op extends Operation>(
    op: Op,
    params: Params<Op>,
    options: CallOptions = {},
  ): Promise<Reply<Op>> {
    return new Promise<object>((resolve, reject) => {
      const request = { ...this.#prepare(op, params, options), resolve, reject };
      this.#pending.set(request.id, request);
      this.#pendingBytes += request.bytes;
      this.#unsent.add(request);
      if (this.#mayRun(request)) this.#startClock(request);
      this.#pump();
    }) as Promise<Reply<Op>>;
  }

  /** Holds new and resent requests, and stops their deadlines. `hello` and `freeze` still pass. */
  suspend(): void {
    this.#suspended = true;
    for (const request of this.#pending.values()) if (!request.urgent) this.#stopClock(request);
  }

  resume(): void {
    this.#suspended = false;
    this.#goOn();
  }

  /** The guest cannot run: holds every request, and stops every deadline. */
  halt(): void {
    this.#halted = true;
    for (const request of this.#pending.values()) this.#stopClock(request);
  }

  /** Ends a halt. Deadlines begin anew, since the guest may have stopped before we knew. */
  thaw(): void {
    if (!this.#halted) return;
    this.#halted = false;
    for (const request of this.#pending.values()) request.remainingMs = request.deadlineMs;
    this.#goOn();
  }

  /** Gives up the current stream, for a caller who knows that it is dead before it says so. */
  reconnect(): void {
    if (this.#stream) this.#lose(this.#stream);
  }

  /** Rejects everything pending, and every later call, with code `closed` and this message. */
  close(reason: string): void {
    this.#closedReason ??= reason;
    clearTimeout(this.#backoff);
    for (const request of this.#pending.values()) {
      this.#settle(request, new GuestError('closed', reason));
    }
    this.reconnect();
  }

  #prepare(op: Operation, given: unknown, { payload = NO_BYTES, key, deadlineMs }: CallOptions) {
    if (this.#closedReason !== undefined) throw new GuestError('closed', this.#closedReason);
    const checked = operations[op].params.safeParse(given);
    if (!checked.success) {
      throw new GuestError('invalid_argument', `${op}: ${z.prettifyError(checked.error)}`);
    }
    if (key !== undefined && key.length > MAX_KEY_LENGTH) {
      throw new GuestError('invalid_argument', `a key has at most ${MAX_KEY_LENGTH} characters`);
    }
    const params = given as ReplyLimits & { waitMs?: number };
    const id = this.#nextId++;
    const session = this.#session;
    key ??= operations[op].keyed ? `${session}:${id}` : undefined;
    const encode = (params: object) =>
      Buffer.from(JSON.stringify({ session, id, op, key, params }));
    // A clock reading is only good when it is sent. It is text because it exceeds 2^53.
    const stamped = () => encode({ ...params, timeNs: `${Date.now()}000000` });
    const first = op === 'hello' ? stamped() : encode(params);
    if (first.length > MAX_HEADER_BYTES || payload.length > MAX_PAYLOAD_BYTES) {
      throw new GuestError('limit_exceeded', `${op}: parameters and payload hold 1 MiB each`);
    }
    const urgent = ['hello', 'freeze', 'sync', 'volume.sync'].includes(op);
    const bytes = first.length + payload.length;
    const full =
      this.#pending.size >= MAX_PENDING || this.#pendingBytes + bytes > MAX_PENDING_BYTES;
    if (full && !urgent) {
      throw new GuestError('limit_exceeded', 'too many requests are waiting for this guest');
    }
    deadlineMs = Math.min(
      deadlineMs ?? this.#defaultDeadlineMs + (params.waitMs ?? 0),
      MAX_TIMER_MS,
    );
    const header = op === 'hello' ? stamped : () => first;
    const limits = { length: params.length, maxBytes: params.maxBytes };
    return { id, op, limits, urgent, header, payload, bytes, deadlineMs, remainingMs: deadlineMs };
  }

  #mayRun(request: Request): boolean {
    return !this.#halted && (request.urgent || !this.#suspended);
  }

  #goOn(): void {
    for (const request of this.#pending.values()) {
      if (this.#mayRun(request)) this.#startClock(request);
    }
    this.#pump();
  }

  #startClock(request: Request): void {
    const expire = () => {
      const message = `the guest did not answer ${request.op} within ${request.deadlineMs} ms`;
      this.#settle(request, new GuestError('unresponsive', message, { cause: this.#lastFailure }));
      this.#pump();
    };
    request.clock ??= {
      timer: setTimeout(expire, Math.max(request.remainingMs, 0)),
      startedMs: performance.now(),
    };
  }

  #stopClock(request: Request): void {
    if (!request.clock) return;
    clearTimeout(request.clock.timer);
    request.remainingMs -= performance.now() - request.clock.startedMs;
    request.clock = undefined;
  }

  #settle(request: Request, outcome: object): void {
    this.#stopClock(request);
    this.#pending.delete(request.id);
    this.#pendingBytes -= request.bytes;
    if (!this.#unsent.delete(request)) this.#inFlightPayloadBytes -= request.payload.length;
    if (outcome instanceof GuestError) request.reject(outcome);
    else request.resolve(outcome);
  }

  /** Sends what may be sent now, connecting first if need be. */
  #pump(): void {
    if (this.#halted) return;
    const stream = this.#stream;
    if (!stream) {
      if (this.#connecting || this.#backoff) return;
      if ([...this.#unsent].some((request) => this.#mayRun(request))) void this.#open();
      return;
    }
    for (const request of this.#unsent) if (request.urgent) this.#send(stream, request);
    if (this.#suspended) return;
    let payloadsHeld = false;
    for (const request of this.#unsent) {
      const inFlight = this.#pending.size - this.#unsent.size;
      if (stream.writableNeedDrain || inFlight >= MAX_IN_FLIGHT) return;
      // Reads overtake held writes: a read may be what makes room for them.
      const bytes = request.payload.length;
      payloadsHeld ||= this.#inFlightPayloadBytes + bytes > MAX_IN_FLIGHT_PAYLOAD_BYTES;
      if (bytes === 0 || !payloadsHeld) this.#send(stream, request);
    }
  }

  #send(stream: Duplex, request: Request): void {
    this.#unsent.delete(request);
    this.#inFlightPayloadBytes += request.payload.length;
    stream.write(encodeFrame(request.header(), request.payload));
  }

  async #open(): Promise<void> {
    this.#connecting = true;
    let stream: Duplex;
    try {
      stream = await this.#connect();
    } catch (error) {
      this.#lastFailure = error;
      return this.#retry();
    } finally {
      this.#connecting = false;
    }
    stream.on('error', (error) => {
      this.#lastFailure = error;
      this.#lose(stream);
    });
    this.#stream = stream;
    if (this.#closedReason !== undefined || stream.destroyed) return this.#lose(stream);
    this.#inbound.follow(stream, (frame) => this.#receive(frame));
    stream.on('drain', () => this.#pump());
    stream.on('end', () => this.#lose(stream));
    stream.on('close', () => this.#lose(stream));
    this.#pump();
  }

  #lose(stream: Duplex): void {
    if (this.#stream !== stream) return;
    this.#stream = undefined;
    stream.destroy();
    this.#unsent = new Set(this.#pending.values());
    this.#inFlightPayloadBytes = 0;
    this.#retry();
  }

  #retry(): void {
    if (this.#closedReason !== undefined) return;
    const delayMs = Math.min(2 ** this.#failures++, MAX_BACKOFF_MS);
    this.#backoff = setTimeout(() => {
      this.#backoff = undefined;
      this.#pump();
    }, delayMs);
  }

  /** Returns whether the frame answered a request. */
  #receive({ header, payload }: Frame): boolean {
    const reply = parseEnvelope(header);
    // Any other session is the host of an earlier life of this guest.
    const request = reply?.session === this.#session ? this.#pending.get(reply.id) : undefined;
    if (!reply || !request) return false;
    this.#failures = 0;
    this.#lastFailure = undefined;
    this.#settle(request, checkReply(request.op, request.limits, reply, payload));
    this.#pump();
    return true;
  }
}
