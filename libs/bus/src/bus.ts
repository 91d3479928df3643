import { setTimeout as sleep } from 'node:timers/promises';
import {
  broadcastSubject,
  callInbox,
  forwarded,
  internalSubject,
  isInbox,
  nothing,
  OffshootError,
  openReply,
  operationsOf,
  streamInbox,
  type Absence,
  type Call,
  type Caller,
  type OwnedBy,
  type Owner,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { connectNats } from '@offshoot/nats-link';
import {
  callAnswered,
  currentTraceparent,
  inSpan,
  SpanKind,
  untraced,
  type Logger,
} from '@offshoot/telemetry';
import { Events, headers, type Msg, type NatsConnection } from 'nats';
import type { z } from 'zod';
import { Budget } from './budget';
import { Requester } from './requester';
import { Responder } from './responder';

const SILENCE_MS = 15_000;
const FLUSH_MS = 2000;

export interface BusOptions {
  url: string;
  user?: string;
  password?: string;
  /** The service. It also names the connection in NATS's monitoring. */
  name: string;
  /** Copies of each JetStream stream that this service makes. 1 by default. */
  streamReplicas?: number;
  timeoutScale: number;
  log: Logger;
}

export interface BroadcastOptions<Result> {
  /** How long to gather answers. Nobody knows how many will come. */
  waitMs: number;
  /** Only this service's replicas are asked. */
  service?: string;
  /** Ends the wait early. */
  isEnough?(results: Result[]): boolean;
}

type Awaitable<T> = T | Promise<T>;

/** One handler for each public operation that a service owns. */
export type OwnerHandlers<Own extends Owner> = {
  [Name in OwnedBy<Own>]: (
    request: ParsedRequestOf<Name>,
    caller: Caller,
  ) => Awaitable<ResultOf<Name> | (Own extends 'vm-host' ? Absence : never)>;
};

const decode = (bytes: Uint8Array): unknown =>
  JSON.parse(Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString());

/** Typed calls between services, with the trace carried along. */
export class Bus {
  readonly streamReplicas: number;
  private readonly name: string;
  private readonly log: Logger;
  private readonly budget = new Budget();
  private readonly requester: Requester;
  private readonly responder: Responder;

  private constructor(
    readonly nats: NatsConnection,
    { name, user, log, timeoutScale, streamReplicas = 1 }: BusOptions,
  ) {
    this.name = name;
    this.log = log;
    this.streamReplicas = streamReplicas;
    this.requester = new Requester(nats, callInbox(user), SILENCE_MS * timeoutScale);
    this.responder = new Responder(nats, log, { keepAlive: true });
    void this.followStatus(user);
  }

  /** False while NATS is out of reach. The connection is retried for ever. */
  get connected(): boolean {
    return this.requester.connected;
  }

  /** Waits for NATS to come up. Wrong credentials are an error, and so is a failure of TLS. */
  static async connect(options: BusOptions): Promise<Bus> {
    let lastReason = '';
    const nats = await connectNats({
      ...options,
      inboxPrefix: streamInbox(options.user),
      wait: true,
      onDialError({ message: reason }) {
        if (reason !== lastReason) options.log.warn({ reason }, 'cannot connect to NATS');
        lastReason = reason;
      },
    });
    return new Bus(nats, options);
  }

  /**
   * Rejects with the handler's error, or with `unavailable` if nobody answers; the handler may
   * then have run all the same.
   */
  async call<Request extends z.ZodType, Result extends z.ZodType>(
    call: Call<Request, Result>,
    request: z.input<Request>,
    nodeId?: string,
  ): Promise<z.output<Result>> {
    const carried = headers();
    const traceparent = currentTraceparent();
    if (traceparent) carried.set('traceparent', traceparent);
    const who = nodeId === undefined ? call.name.replace(/\..*/, '') : `node ${nodeId}`;
    const subject = internalSubject(call, nodeId);
    const reply = await this.requester.request(subject, who, JSON.stringify(request), carried);
    callAnswered();
    return openReply(decode(reply), call.result);
  }

  /** A call that comes with no trace, such as a heartbeat, gets no span. */
  serve<Request extends z.ZodType, Result extends z.ZodType>(
    call: Call<Request, Result>,
    handle: (request: z.output<Request>) => Awaitable<z.input<Result>>,
    nodeId?: string,
  ): void {
    const subject = internalSubject(call, nodeId);
    this.responder.listen(subject, this.handler(call, handle), { accepts: isInbox });
  }

  /** Serves a call whose reply says only that it has been done. */
  serveAction<Request extends z.ZodType>(
    call: Call<Request, typeof nothing>,
    act: (request: z.output<Request>) => unknown,
    nodeId?: string,
  ): void {
    const handle = async (request: z.output<Request>) => {
      await act(request);
      return {};
    };
    this.serve(call, handle, nodeId);
  }

  /**
   * Asks every process that has called `serveEach`, and resolves with the results that came in
   * time. One that fails is left out. The trace is not carried along.
   */
  async broadcast<Request extends z.ZodType, Result extends z.ZodType>(
    call: Call<Request, Result>,
    request: z.input<Request>,
    options: BroadcastOptions<z.output<Result>>,
  ): Promise<z.output<Result>[]> {
    const results: z.output<Result>[] = [];
    const subject = broadcastSubject(call, options.service);
    await this.requester.gather(subject, JSON.stringify(request), options.waitMs, (reply) => {
      try {
        results.push(openReply(decode(reply), call.result));
      } catch (err) {
        this.log.warn({ err, subject }, 'a process failed to answer a broadcast');
      }
      return options.isEnough?.(results) ?? false;
    });
    return results;
  }

  /** Answers each `broadcast` of this call to all services, or to this one. */
  serveEach<Request extends z.ZodType, Result extends z.ZodType>(
    call: Call<Request, Result>,
    handle: (request: z.output<Request>) => Awaitable<z.input<Result>>,
  ): void {
    for (const subject of [broadcastSubject(call), broadcastSubject(call, this.name)]) {
      this.responder.listen(subject, this.handler(call, handle), { accepts: isInbox, each: true });
    }
  }

  /** Serves the public operations that the gateway forwards to `owner`. */
  serveOperations<Own extends Owner>(
    owner: Own,
    handlers: OwnerHandlers<Own>,
    nodeId?: string,
  ): void {
    for (const name of operationsOf(owner)) {
      // `forwarded[name]` has checked the request against the schema of this same operation.
      const handle = handlers[name] as (request: unknown, caller: Caller) => unknown;
      this.serve(forwarded[name], ({ request, caller }) => handle(request, caller), nodeId);
    }
  }

  /** Stops serving. Calls to other services still work. */
  drain(graceMs: number): Promise<void> {
    return this.responder.drain(graceMs);
  }

  async close(): Promise<void> {
    // With NATS gone there is nobody to flush to, and the callers time out on their own.
    const flushed = this.nats.flush().catch(() => undefined);
    await Promise.race([flushed, sleep(FLUSH_MS, undefined, { ref: false })]);
    await this.nats.close();
  }

  private handler<Request extends z.ZodType>(
    call: Call<Request>,
    handle: (request: z.output<Request>) => unknown,
  ): (message: Msg) => Promise<unknown> {
    return ({ data, headers }) => {
      const run = () =>
        this.budget.within(data.length, async () => await handle(call.request.parse(decode(data))));
      const parent = headers?.get('traceparent');
      return parent
        ? inSpan(call.name, run, { parent, kind: SpanKind.SERVER })
        : untraced(call.name, run);
    };
  }

  private async followStatus(user = 'anonymous'): Promise<void> {
    for await (const { type, permissionContext: refused } of this.nats.status()) {
      if (refused) {
        const verb = refused.operation === 'publish' ? 'publish' : 'subscribe';
        const message = `NATS does not let the user ${user} ${verb} to ${refused.subject}`;
        this.log.error(`${message}: its permissions may be older than this release`);
        this.requester.refuse(refused.subject, new OffshootError('internal', message));
      } else if (type === Events.Disconnect || type === Events.Reconnect) {
        this.requester.connected = type === Events.Reconnect;
        this.log.warn(this.connected ? 'NATS is back' : 'NATS is out of reach');
      }
    }
  }
}
