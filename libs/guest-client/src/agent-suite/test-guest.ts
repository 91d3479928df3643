import { randomBytes, randomUUID } from 'node:crypto';
import { Duplex } from 'node:stream';
import { TIMEOUT_SCALE, waitFor, type Guest } from '@offshoot/testing';
import { expect } from 'vitest';
import { GuestClient, MAX_CHUNK_BYTES, type Identity, type Params, type Reply } from '../index';

/** Only a hang takes this long. */
export const PATIENCE_MS = 300_000 * TIMEOUT_SCALE;

export type CommandOptions = Partial<Params<'command.start'>> & { input?: string | Buffer };

export function identity(sandboxId: string, rest: Partial<Identity> = {}): Identity {
  const hex = (bytes: number) => randomBytes(bytes).toString('hex');
  const env = { SANDBOX: sandboxId };
  return { sandboxId, hostname: sandboxId, machineId: hex(16), entropyHex: hex(32), env, ...rest };
}

function asText(id: string, reply: Reply<'command.read'>) {
  const [out, err] = [[0, reply.stdout.length], [reply.stdout.length]].map((range) =>
    reply.payload.subarray(...range).toString(),
  ) as [string, string];
  return { id, ...reply, ...reply.exit, out, err };
}

export async function refused(call: Promise<unknown>, code: string, cause = /./): Promise<void> {
  await expect(call).rejects.toMatchObject({ code });
  await expect(call).rejects.toThrow(cause);
}

/** Shorthand for a real guest's operations, and a way to cut its channel as a snapshot would. */
export class TestGuest {
  machine!: Guest;
  client!: GuestClient;
  private link: Duplex | undefined;
  private cuts = { toGuest: Infinity, toHost: Infinity };

  attach(machine: Guest): this {
    this.machine = machine;
    this.client = machine.agent;
    return this;
  }

  /** Takes the channel over with a new client, as the host of a restored guest would. */
  newSession(): void {
    const { vm } = this.machine;
    const client = new GuestClient(async () => {
      const socket = await vm.connect();
      const link: Duplex = new Duplex({
        read: () => undefined,
        write: (chunk: Buffer, _encoding, done) => {
          if (this.link === link) this.carry('toGuest', chunk, (part) => socket.write(part));
          done();
        },
      });
      // The guest closes a connection that a newer one replaces, or ends with the VMM.
      socket.removeAllListeners('error').on('error', () => undefined);
      socket.removeAllListeners('data').on('data', (chunk: Buffer) => {
        if (this.link === link) this.carry('toHost', chunk, (part) => link.push(part));
      });
      socket.resume();
      return (this.link = link);
    });
    void vm.exited.then(({ cause }) => client.close(cause));
    this.client = client;
  }

  /** Breaks the connection once this many more bytes have gone that way. */
  cutAfter(direction: 'toGuest' | 'toHost', bytes: number): void {
    this.cuts[direction] = bytes;
  }

  private carry(direction: 'toGuest' | 'toHost', chunk: Buffer, pass: (part: Buffer) => void) {
    pass(chunk.subarray(0, this.cuts[direction]));
    this.cuts[direction] -= chunk.length;
    if (this.cuts[direction] >= 0) return;
    this.cuts[direction] = Infinity;
    this.link?.destroy();
    this.link = undefined;
  }

  /** Starts words, or a script, without waiting for the end. */
  async start(what: string | string[], { input = '', ...options }: CommandOptions = {}) {
    const words = typeof what === 'string' ? { script: what } : { argv: what };
    const params = { id: randomUUID(), stdin: 'closed' as const, ...words, ...options };
    const payload = Buffer.from(input);
    return asText(params.id, await this.client.call('command.start', params, { payload }));
  }

  run(what: string | string[], options: CommandOptions = {}) {
    return this.start(what, { waitMs: PATIENCE_MS, ...options });
  }

  /** The output of a command that has to succeed. */
  async out(what: string | string[], options: CommandOptions = {}): Promise<string> {
    const { exitCode, err, out } = await this.run(what, options);
    expect({ exitCode, err }).toEqual({ exitCode: 0, err: '' });
    return out;
  }

  /** Waits for the end, unless told otherwise. */
  async read(id: string, options: Partial<Params<'command.read'>> = {}) {
    const from = { id, stdoutOffset: 0, stderrOffset: 0, maxBytes: MAX_CHUNK_BYTES };
    const params = { ...from, waitMs: PATIENCE_MS, until: 'end' as const, ...options };
    return asText(id, await this.client.call('command.read', params));
  }

  async awaitOutput(id: string, text: string): Promise<void> {
    for (let seen = ''; !seen.includes(text);) {
      const reply = await this.read(id, { stdoutOffset: Buffer.byteLength(seen), until: 'output' });
      seen += reply.out;
      if (reply.exit) expect(seen + reply.err).toContain(text);
    }
  }

  async cat(path: string): Promise<string> {
    const params = { path, offset: 0, length: MAX_CHUNK_BYTES };
    return (await this.client.call('file.read', params)).payload.toString();
  }

  put(path: string, content: string | Buffer, rest: Partial<Params<'file.write'>> = {}) {
    const payload = Buffer.from(content);
    return this.client.call('file.write', { path, truncate: true, ...rest }, { payload });
  }

  async exists(path: string): Promise<boolean> {
    try {
      return Boolean(await this.client.call('file.stat', { path }));
    } catch (error) {
      expect(error).toMatchObject({ code: 'not_found' });
      return false;
    }
  }

  /** Waits until no command has a cgroup left, and so no process either. */
  async awaitIdle(): Promise<void> {
    await waitFor(async () => {
      const params = { path: '/sys/fs/cgroup/offshoot', depth: 1, limit: 1000 };
      const { entries } = await this.client.call('file.list', params);
      expect(entries.filter(({ type }) => type === 'directory')).toEqual([]);
    });
  }
}
