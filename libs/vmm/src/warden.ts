import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { uptime } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { connectAt, evict } from '@offshoot/block-client';
import * as z from 'zod';

const PROTOCOL_VERSION = 1;
const ANSWER_TIMEOUT_MS = 5000;
const START_TIMEOUT_MS = 60_000;

const reply = z.object({ untilMs: z.number() });

/** The clock of leases: the time since boot, suspend included, in steps of 10 ms. */
export const uptimeMs = () => Math.round(uptime() * 1000);

export interface WardenOptions {
  /** blockd's, of which the warden is a command. */
  binary: string;
  runDir: string;
  /** With no owner for this long, the warden kills the VMMs and ends. */
  lingerMs: number;
  timeoutScale: number;
}

/** Gives the next line, or undefined if the stream ends or the time runs out first. */
async function nextLine(lines: AsyncIterator<string>, timeoutMs: number) {
  let timer: NodeJS.Timeout | undefined;
  // After a stop of this process the timer is due at once, so what has arrived gets its turn first.
  const late = new Promise<undefined>((resolve) => {
    timer = setTimeout(() => setImmediate(resolve, undefined), timeoutMs);
  });
  const next = await Promise.race([lines.next().catch(() => undefined), late]);
  clearTimeout(timer);
  return next?.done === false ? next.value : undefined;
}

const linesOf = (input: NodeJS.ReadableStream) =>
  createInterface({ input })[Symbol.asyncIterator]();

/**
 * The process that stops every VMM of a run folder, with SIGSTOP, when the node's lease runs out.
 * It outlives its owner. One that has died, hangs or is of another version is replaced. Make one
 * call at a time.
 */
export class Warden {
  /** When the lease ends, by `uptimeMs`, as the warden has confirmed. A new node has none: 0. */
  untilMs = 0;
  private talk: { socket: Socket; lines: AsyncIterator<string> } | undefined;
  private readonly socketPath: string;

  private constructor(private readonly options: WardenOptions) {
    this.socketPath = join(options.runDir, 'warden.sock');
  }

  /** Takes over the folder's warden, with its lease, or starts one. */
  static async open(options: WardenOptions): Promise<Warden> {
    const warden = new Warden(options);
    await warden.renew(null);
    return warden;
  }

  /** Sets the end of the lease. With null it only sees that a warden is there. */
  async renew(untilMs: number | null): Promise<void> {
    if (await this.ask(untilMs)) return;
    await this.replace();
    if (!(await this.ask(untilMs))) throw new Error('a new warden does not answer');
  }

  async stop(): Promise<void> {
    await evict(this.options.binary, this.socketPath);
    this.hangUp();
    await rm(this.socketPath, { force: true });
  }

  private async ask(untilMs: number | null): Promise<boolean> {
    if (!this.talk) {
      const socket = await connectAt(this.socketPath).catch(() => undefined);
      if (!socket) return false;
      this.talk = { socket, lines: linesOf(socket) };
    }
    const { socket, lines } = this.talk;
    socket.write(`${JSON.stringify({ version: PROTOCOL_VERSION, untilMs })}\n`);
    const line = await nextLine(lines, ANSWER_TIMEOUT_MS * this.options.timeoutScale);
    if (line === undefined) this.hangUp();
    else this.untilMs = reply.parse(JSON.parse(line)).untilMs;
    return line !== undefined;
  }

  private hangUp(): void {
    this.talk?.socket.destroy();
    this.talk = undefined;
  }

  private async replace(): Promise<void> {
    const { binary, runDir, lingerMs, timeoutScale } = this.options;
    await evict(binary, this.socketPath);
    const child = spawn(binary, ['warden', runDir, `${lingerMs}`, `${this.untilMs}`], {
      detached: true,
      stdio: ['ignore', 'pipe', 'ignore'],
    });
    await once(child, 'spawn');
    child.unref();
    const greeting = await nextLine(linesOf(child.stdout), START_TIMEOUT_MS * timeoutScale);
    child.stdout.destroy();
    if (greeting?.includes('"result"')) return;
    child.kill('SIGKILL');
    throw new Error(`the warden did not start: ${greeting ?? 'it said nothing'}`);
  }
}
