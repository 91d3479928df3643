import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { BlockdError } from './errors';
import { parseReply, PROTOCOL_VERSION, resultOf, type Reply } from './protocol';
import { connectAt } from './socket';

/** Only catches a hung daemon: compacting a large stack on a busy disk takes minutes. */
const CALL_TIMEOUT_MS = 1_800_000;
/** blockd cannot say which request a longer line was, so none is sent. */
const MAX_LINE_BYTES = 1 << 20;

/** Concurrent requests over blockd's socket, matched to their replies by id. */
export class Connection {
  private readonly pending = new Map<number, (outcome: Reply | BlockdError) => void>();
  private nextId = 1;
  private failure: string | undefined;

  /** Resolves when the connection has ended, for any reason. */
  readonly closed: Promise<void>;

  private constructor(private readonly socket: Socket) {
    this.closed = new Promise((resolve) => socket.once('close', () => resolve()));
    createInterface({ input: socket })
      .on('line', (line) => this.receive(line))
      .on('error', (error: Error) => this.fail(`the connection failed: ${error.message}`));
    socket.on('error', (error) => this.fail(`the connection failed: ${error.message}`));
    socket.on('close', () => this.fail('the connection closed'));
  }

  static async open(socketPath: string): Promise<Connection> {
    return new Connection(await connectAt(socketPath));
  }

  async call<T>(op: string, args: object, timeoutMs = CALL_TIMEOUT_MS): Promise<T> {
    if (this.failure) throw unavailable(this.failure);
    const id = this.nextId++;
    const line = `${JSON.stringify({ version: PROTOCOL_VERSION, id, op, args })}\n`;
    if (Buffer.byteLength(line) > MAX_LINE_BYTES) {
      throw new BlockdError('invalid', 'a request is at most 1 MiB long');
    }
    const outcome = await new Promise<Reply | BlockdError>((settle) => {
      const timer = setTimeout(
        () => this.pending.get(id)?.(unavailable(`no answer to ${op} in ${timeoutMs} ms`)),
        timeoutMs,
      );
      this.pending.set(id, (value) => {
        clearTimeout(timer);
        this.pending.delete(id);
        settle(value);
      });
      this.socket.write(line);
    });
    if (outcome instanceof BlockdError) throw outcome;
    return resultOf<T>(outcome);
  }

  /** Rejects pending and later calls. The first cause wins. */
  fail(cause: string): void {
    this.failure ??= cause;
    this.socket.destroy();
    for (const settle of this.pending.values()) settle(unavailable(this.failure));
  }

  private receive(line: string): void {
    const reply = parseReply(line);
    if (typeof reply?.id === 'number') this.pending.get(reply.id)?.(reply);
    else this.fail(`unexpected reply: ${line.slice(0, 300)}`);
  }
}

function unavailable(cause: string): BlockdError {
  return new BlockdError('unavailable', `blockd is unavailable: ${cause}`);
}
