import { randomUUID } from 'node:crypto';
import { addAbortSignal, type Readable } from 'node:stream';
import {
  api,
  isOperation,
  MAX_REQUEST_BYTES,
  OffshootError,
  requestTooLarge,
  type ErrorCode,
  type ResultOf,
} from '@offshoot/contracts';
import { download, isWhole, tunnel, upload, uploadByDigest, type Attempt } from './byte-streams';
import { feed, follow } from './command-streams';
import { lifecycleEvents } from './events';
import { HttpDoor } from './http-door';
import { followJob } from './job-stream';
import { retrying } from './retry';
import { decodeReply, headerValue, type Headers, type Transport } from './transport';
import type { Client, ConnectOptions, StreamOptions } from './types';
import { inPieces, uploadMissing, type SendUpload } from './uploads';

const DEFAULT_RETRY_FOR_MS = 30_000;
const CALL_LIMIT_MS = 30 * 60_000;
/** These have a timeout of their own. */
const UNLIMITED: string[] = ['sandbox.exec', 'sandbox.grade'];
const DAY_MS = 24 * 3600_000;

const variable = (name: string) => process.env[`OFFSHOOT_${name}`]?.trim() || undefined;

function missing(option: string, name: string): never {
  throw new OffshootError('invalid_request', `give "${option}", or set OFFSHOOT_${name}`);
}

/** Makes a client. Over NATS it connects at once; over HTTP, with the first call. */
export async function connect(options: ConnectOptions = {}): Promise<Client> {
  const { retryForMs = DEFAULT_RETRY_FOR_MS } = options;
  if (!(retryForMs >= 0)) {
    throw new OffshootError('invalid_request', '"retryForMs" must be 0 or more');
  }
  const url = options.url ?? variable('URL');
  const natsUrl = options.natsUrl ?? variable('NATS_URL');
  const apiKey = options.apiKey ?? variable('API_KEY') ?? missing('apiKey', 'API_KEY');
  const authorization = `Bearer ${headerValue('the API key', apiKey)}`;
  const door = url === undefined ? undefined : await HttpDoor.at(url, options.ca);

  const preferNats = options.natsUrl !== undefined || (!door && natsUrl !== undefined);
  if ((options.transport ?? (preferNats ? 'nats' : 'http')) === 'http') {
    return createClient(door ?? missing('url', 'URL'), door, authorization, retryForMs);
  }
  const { NatsDoor } = await import('./nats-door');
  const nats = await NatsDoor.connect({
    url: natsUrl ?? missing('natsUrl', 'NATS_URL'),
    user: options.user ?? variable('NATS_USER'),
    password: options.password ?? variable('NATS_PASSWORD'),
    inbox: options.inbox ?? variable('NATS_INBOX'),
    ca: options.ca,
    resend: retryForMs > 0,
  });
  return createClient(nats, door, authorization, retryForMs);
}

function createClient(
  transport: Transport,
  door: HttpDoor | undefined,
  authorization: string,
  retryForMs: number,
): Client {
  const inFlight = new Set<AbortController>();
  let closed: OffshootError | undefined;

  /** Retries `attempt` until it succeeds, the caller aborts, the client closes or time is up. */
  async function perform<T>(
    { traceparent, signal }: StreamOptions,
    { retry = true, limitMs, final }: { retry?: boolean; limitMs?: number; final?: ErrorCode },
    attempt: (headers: Headers, signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    if (closed) throw closed;
    signal?.throwIfAborted();
    const headers: Headers = { Authorization: authorization };
    if (traceparent !== undefined) headers.traceparent = headerValue('traceparent', traceparent);

    const stop = new AbortController();
    const abort = () => stop.abort(signal?.reason);
    const expire = () => stop.abort(new OffshootError('unavailable', 'no reply came in time'));
    const timer = limitMs === undefined ? undefined : setTimeout(expire, limitMs);
    signal?.addEventListener('abort', abort);
    inFlight.add(stop);
    try {
      return await retrying(
        retry ? retryForMs : 0,
        stop.signal,
        () => attempt(headers, stop.signal),
        final,
      );
    } finally {
      inFlight.delete(stop);
      signal?.removeEventListener('abort', abort);
      clearTimeout(timer);
    }
  }

  const overHttp = <T>(
    options: StreamOptions,
    limits: Parameters<typeof perform>[1],
    attempt: (attempt: Attempt) => Promise<T>,
  ) =>
    perform(options, limits, (headers, signal) =>
      attempt({ door: door ?? missing('url', 'URL'), headers, signal }),
    );

  const streamed: SendUpload = (source, read, options) =>
    overHttp(options, {}, (attempt) => uploadByDigest(attempt, source, read()));

  const client: Client = {
    async call(name, request, options = {}) {
      if (!isOperation(name)) {
        throw new OffshootError('invalid_request', `there is no operation "${String(name)}"`);
      }
      const body = Buffer.from(JSON.stringify(request ?? {}));
      if (body.length > MAX_REQUEST_BYTES) throw requestTooLarge();
      const { idempotencyKey: key = api[name].changes ? randomUUID() : null } = options;
      const keyed: Headers = {};
      if (key !== null) keyed['Idempotency-Key'] = headerValue('idempotencyKey', key);
      const waitMs = Number((request as { waitMs?: number } | undefined)?.waitMs) || 0;
      const limitMs = UNLIMITED.includes(name)
        ? undefined
        : CALL_LIMIT_MS + Math.min(Math.max(waitMs, 0), DAY_MS);
      // The caller has said how long to wait for room, and a retry would wait as long again.
      const queued = (request as { queueMs?: number } | undefined)?.queueMs !== undefined;
      const final = queued ? 'no_capacity' : undefined;
      return perform(options, { limitMs, final }, async (headers, signal) => {
        const reply = await transport.send(name, body, { ...headers, ...keyed }, signal);
        return decodeReply(reply, api[name].result) as ResultOf<typeof name>;
      });
    },
    follow: (command, options) => follow(client, command, options),
    feed: (command, source, options) => feed(client, command, source, options),
    download: async (file, options = {}) =>
      abortable(
        await overHttp(options, { limitMs: CALL_LIMIT_MS }, (attempt) => download(attempt, file)),
        options,
      ),
    upload: (file, content, options = {}) =>
      overHttp(options, { retry: isWhole(content) }, (attempt) => upload(attempt, file, content)),
    uploadMissing: (sources, options) =>
      uploadMissing(client, transport === door ? streamed : inPieces(client), sources, options),
    followJob: (job, options) => followJob(client, job, options),
    async tunnel({ wait = true, ...target }, options = {}) {
      const limits = {
        limitMs: CALL_LIMIT_MS,
        final: wait ? undefined : 'connection_refused',
      } as const;
      return abortable(
        await overHttp(options, limits, (attempt) => tunnel(attempt, target)),
        options,
      );
    },
    events: (of, options = {}) =>
      perform(options, {}, () => lifecycleEvents(transport, of, options.signal)),
    [Symbol.asyncDispose]: () => client.close(),
    async close() {
      closed ??= new OffshootError('unavailable', 'the client is closed', { retryable: false });
      for (const call of inFlight) call.abort(closed);
      door?.close();
      await transport.close();
    },
  };
  return client;
}

function abortable<Stream extends Readable>(stream: Stream, { signal }: StreamOptions): Stream {
  return signal ? addAbortSignal(signal, stream) : stream;
}
