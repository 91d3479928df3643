import { randomInt } from 'node:crypto';
import { EventEmitter, once } from 'node:events';
import type { Duplex } from 'node:stream';
import * as z from 'zod';

const MAX_LINE_BYTES = 1 << 20;

const message = z.object({
  id: z.number().optional(),
  event: z.string().optional(),
  data: z.object({ status: z.string().optional().catch(undefined) }).optional(),
  error: z.object({ desc: z.string() }).optional(),
});

/** A client of QEMU's machine protocol. Commands run in order, so callers may pipeline them. */
export class Qmp {
  private readonly arrivals = new EventEmitter();
  /** QEMU may send a new connection the reply to a command of the one before. */
  private nextId = randomInt(2 ** 40);
  private partial = '';

  constructor(private readonly socket: Duplex) {
    socket.setEncoding('utf8');
    socket.on('data', (text: string) => this.receive(text));
    // The socket breaks only when QEMU ends, which every caller watches for.
    socket.on('error', () => undefined);
  }

  async execute(command: string, parameters: object = {}): Promise<void> {
    const id = this.nextId++;
    this.socket.write(`${JSON.stringify({ execute: command, arguments: parameters, id })}\n`);
    const [refusal] = (await once(this.arrivals, `reply ${id}`)) as [string | undefined];
    if (refusal !== undefined) throw new Error(`QEMU refused ${command}: ${refusal}`);
  }

  /** Resolves at the next event of this name, which is followed by its status if it has one. */
  async event(name: string): Promise<void> {
    await once(this.arrivals, `event ${name}`);
  }

  private receive(text: string): void {
    const lines = (this.partial + text).split('\n');
    this.partial = lines.pop() ?? '';
    try {
      if (this.partial.length > MAX_LINE_BYTES) throw new Error('QMP line too long');
      for (const line of lines) {
        const { id, event, data, error } = message.parse(JSON.parse(line));
        if (id !== undefined) this.arrivals.emit(`reply ${id}`, error?.desc);
        else if (event !== undefined)
          this.arrivals.emit(['event', event, data?.status].filter(Boolean).join(' '));
      }
    } catch (error) {
      this.socket.destroy(error as Error);
    }
  }
}
