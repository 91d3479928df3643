import { setTimeout as sleep } from 'node:timers/promises';
import { MAX_OUTPUT_BYTES, randomId, type BuildExit } from '@offshoot/contracts';
import { isGuestError, MAX_CHUNK_BYTES, type GuestClient } from '@offshoot/guest-client';
import { splitOutput } from './output';

const POLL_MS = 10_000;
const MIN_POLL_MS = 200;
const MAX_COMPLAINT_LENGTH = 1000;

export interface Offsets {
  stdoutOffset: number;
  stderrOffset: number;
}

/** The next output of a command. `exit` is null until all of it has been returned. */
export async function readOutput(guest: GuestClient, id: string, offsets: Offsets) {
  const askedMs = performance.now();
  const wait = { maxBytes: MAX_OUTPUT_BYTES, waitMs: POLL_MS, until: 'output' } as const;
  const reply = await guest.call('command.read', { id, ...offsets, ...wait });
  const next = {
    stdoutOffset: reply.stdout.offset + reply.stdout.length,
    stderrOffset: reply.stderr.offset + reply.stderr.length,
  };
  const isWhole =
    next.stdoutOffset >= reply.stdout.total && next.stderrOffset >= reply.stderr.total;
  const exit: BuildExit | null = isWhole ? reply.exit : null;
  // A hostile guest can answer a long poll at once, and must not make us spin.
  if (!exit && reply.payload.length === 0 && performance.now() - askedMs < MIN_POLL_MS) {
    await sleep(MIN_POLL_MS);
  }
  return { ...splitOutput(reply), next, exit };
}

/** A tool ended badly. The message is what it said. */
export class ToolFailure extends Error {
  override readonly name = 'ToolFailure';
}

/** One run, as root, of a tool that the guest's agent carries. It works in an image with no shell. */
export class Tool {
  private constructor(
    private readonly guest: GuestClient,
    private readonly id: string,
  ) {}

  static async start(guest: GuestClient, words: string[], timeoutMs?: number): Promise<Tool> {
    const id = randomId();
    const command = { id, argv: ['/proc/1/exe', ...words], user: '0', cwd: '/', timeoutMs };
    const options = { stdin: 'open', lossless: true, waitMs: 0, maxBytes: 0 } as const;
    await guest.call('command.start', { ...command, ...options });
    return new Tool(guest, id);
  }

  /** Sends all of its input, or as much as it takes before it ends. */
  async feed(input: AsyncIterable<Buffer>): Promise<void> {
    let held: Buffer[] = [];
    let heldBytes = 0;
    for await (const piece of input) {
      if (heldBytes + piece.length > MAX_CHUNK_BYTES) {
        if (!(await this.write(Buffer.concat(held), false))) return;
        [held, heldBytes] = [[], 0];
      }
      held.push(piece);
      heldBytes += piece.length;
    }
    await this.write(Buffer.concat(held), true);
  }

  /** Its standard output. Throws a ToolFailure at the end, unless it exited with 0. */
  async *output(): AsyncGenerator<Buffer> {
    let offsets = { stdoutOffset: 0, stderrOffset: 0 };
    let complaint = '';
    for (;;) {
      const { stdout, stderr, next, exit } = await readOutput(this.guest, this.id, offsets);
      offsets = next;
      complaint = (complaint + stderr.toString()).slice(-MAX_COMPLAINT_LENGTH);
      if (stdout.length > 0) yield stdout;
      if (exit?.exitCode === 0) return;
      if (exit) throw new ToolFailure(complaint.trim() || `a tool ended with ${exit.outcome}`);
    }
  }

  /** If its guest has ended, so has it. */
  async kill(): Promise<void> {
    await this.guest
      .call('command.signal', { id: this.id, signal: 'SIGKILL' })
      .catch(() => undefined);
  }

  /** For a tool that prints nothing. */
  async succeeded(): Promise<void> {
    const first = await this.output().next();
    if (!first.done) throw new ToolFailure('a tool wrote output that it should not have');
  }

  /** False if the tool has stopped reading. Its exit then says why. */
  private async write(bytes: Buffer, close: boolean): Promise<boolean> {
    let payload = bytes;
    do {
      const params = { id: this.id, close, waitMs: POLL_MS };
      const reply = await this.guest.call('command.write', params, { payload }).catch(ifEnded);
      if (!reply) return false;
      payload = payload.subarray(reply.accepted);
      if (reply.accepted === 0 && payload.length > 0) await sleep(MIN_POLL_MS);
    } while (payload.length > 0);
    return true;
  }
}

function ifEnded(error: unknown): null {
  if (isGuestError(error, 'wrong_state')) return null;
  throw error;
}
