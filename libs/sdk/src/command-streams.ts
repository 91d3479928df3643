import { hasCode, MAX_CHUNK_BYTES, OffshootError } from '@offshoot/contracts';
import { delay } from './retry';
import type { Client, CommandEvent, CommandRef, StreamOptions } from './types';

const READ_WAIT_MS = 30_000;
const PAUSE_POLL_MS = 250;
/** Half of what a message holds, which leaves room for base64 and still fills a guest's pipe. */
const WRITE_BYTES = MAX_CHUNK_BYTES / 2;

type Calls = Pick<Client, 'call'>;

/** Returns once a sandbox that refused a call with `wrong_state` runs again. */
async function untilRunning(client: Calls, id: string, options: StreamOptions): Promise<void> {
  for (;;) {
    await delay(PAUSE_POLL_MS, options.signal);
    const { state, cause } = await client.call('sandbox.get', { id }, options);
    if (state === 'running') return;
    if (state === 'lost') throw new OffshootError('sandbox_lost', `${id} was lost: ${cause}`);
    if (state === 'deleted') throw new OffshootError('not_found', `${id} was deleted`);
  }
}

/** Makes a call that is safe to repeat, and waits for a resume each time that a pause refuses it. */
export async function throughPauses<T>(
  client: Calls,
  id: string,
  options: StreamOptions,
  call: () => Promise<T>,
): Promise<T> {
  for (;;) {
    try {
      return await call();
    } catch (error) {
      if (!hasCode(error, 'wrong_state')) throw error;
    }
    await untilRunning(client, id, options);
  }
}

export async function* follow(
  client: Calls,
  command: Parameters<Client['follow']>[0],
  options: StreamOptions = {},
): AsyncGenerator<CommandEvent, void> {
  const { id, commandId } = command;
  const next = { stdout: command.stdoutOffset ?? 0, stderr: command.stderrOffset ?? 0 };
  for (;;) {
    const offsets = { stdoutOffset: next.stdout, stderrOffset: next.stderr };
    let page;
    try {
      const request = { id, commandId, ...offsets, waitMs: READ_WAIT_MS };
      page = await client.call('command.read', request, options);
    } catch (error) {
      if (!hasCode(error, 'wrong_state')) throw error;
      yield { type: 'paused' };
      await untilRunning(client, id, options);
      yield { type: 'resumed' };
      continue;
    }
    for (const stream of ['stdout', 'stderr'] as const) {
      const { data, offset } = page[stream];
      if (offset > next[stream]) {
        yield { type: 'dropped', stream, bytes: offset - next[stream], offset: next[stream] };
      }
      if (data) yield { type: 'output', stream, data: Buffer.from(data, 'base64'), offset };
      next[stream] = Math.max(next[stream], page[stream].next);
    }
    if (page.done && page.exit) {
      yield { type: 'exit', exit: page.exit };
      return;
    }
  }
}

export async function feed(
  client: Calls,
  command: CommandRef & { offset?: number; close?: boolean },
  source: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
  options: StreamOptions = {},
): Promise<void> {
  const { id, commandId } = command;
  let offset = command.offset ?? 0;
  // The offset makes a write safe to repeat, and a key would be stored for each keystroke.
  const unkeyed = { ...options, idempotencyKey: null };

  /** Returns how many bytes were taken, or null if the command takes no more. */
  const write = async (bytes: Uint8Array, close: boolean): Promise<number | null> => {
    const data = Buffer.from(bytes).toString('base64');
    const request = { id, commandId, data, encoding: 'base64', offset, close } as const;
    // A paused sandbox and a closed input give one code. It is the input if the sandbox has been
    // running, in one epoch, from before a refusal until after it.
    for (let runningAt: number | undefined; ;) {
      try {
        return (await client.call('command.write', request, unkeyed)).offset - offset;
      } catch (error) {
        if (!hasCode(error, 'wrong_state')) throw error;
      }
      const { state, epoch } = await client.call('sandbox.get', { id }, options);
      if (state === 'running' && epoch === runningAt) return null;
      runningAt = state === 'running' ? epoch : undefined;
      await untilRunning(client, id, options);
    }
  };

  for await (let chunk of source) {
    while (chunk.length > 0) {
      const taken = await write(chunk.subarray(0, WRITE_BYTES), false);
      if (taken === null) return;
      offset += taken;
      chunk = chunk.subarray(taken);
    }
  }
  if (command.close ?? true) await write(new Uint8Array(), true);
}
