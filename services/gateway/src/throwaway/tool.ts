import { setTimeout as sleep } from 'node:timers/promises';
import { ignoring, MAX_CHUNK_BYTES, OffshootError } from '@offshoot/contracts';
import type { Throwaway } from './throwaway';

const POLL_MS = 10_000;
/** A hostile guest can answer a long poll at once, and must not make us spin. */
const NO_PROGRESS_MS = 50;
const MAX_COMPLAINT_LENGTH = 1000;

type Pieces = AsyncIterable<Buffer> | Iterable<Buffer>;

/** Gathers small pieces, and splits large ones. */
async function* chunksOf(pieces: Pieces): AsyncGenerator<Buffer> {
  let [held, heldBytes] = [[] as Buffer[], 0];
  for await (const piece of pieces) {
    held.push(piece);
    if ((heldBytes += piece.length) < MAX_CHUNK_BYTES) continue;
    let rest = Buffer.concat(held);
    for (; rest.length >= MAX_CHUNK_BYTES; rest = rest.subarray(MAX_CHUNK_BYTES)) {
      yield rest.subarray(0, MAX_CHUNK_BYTES);
    }
    [held, heldBytes] = [[rest], rest.length];
  }
  yield Buffer.concat(held);
}

/** Sends all of the input, or as much as the command takes before it ends. */
async function feed(guest: Throwaway, commandId: string, input: Pieces): Promise<void> {
  const write = (bytes: Buffer, close: boolean) =>
    guest
      .call('command.write', {
        commandId,
        data: bytes.toString('base64'),
        encoding: 'base64',
        close,
      })
      .catch(ignoring('wrong_state'));
  for await (let chunk of chunksOf(input)) {
    while (chunk.length > 0) {
      const taken = await write(chunk, false);
      if (!taken) return;
      if (taken.acceptedBytes === 0) await sleep(NO_PROGRESS_MS);
      chunk = chunk.subarray(taken.acceptedBytes);
    }
  }
  await write(Buffer.alloc(0), true);
}

/**
 * Runs one of the tools that the guest's agent carries, as root, and gives its output. A tool reads
 * all of its input before it writes. If it fails, so does this, with what it said.
 */
export async function* toolOutput(
  guest: Throwaway,
  words: string[],
  input?: Pieces,
): AsyncGenerator<Buffer> {
  const { commandId } = await guest.call('command.start', {
    argv: ['/proc/1/exe', ...words],
    user: '0',
    cwd: '/',
    openStdin: input !== undefined,
    lossless: true,
  });
  if (input) await feed(guest, commandId, input);
  let [stdoutOffset, stderrOffset, complaint] = [0, 0, ''];
  for (;;) {
    const position = { commandId, stdoutOffset, stderrOffset, waitMs: POLL_MS };
    const { stdout, stderr, exit, done } = await guest.call('command.read', position);
    [stdoutOffset, stderrOffset] = [stdout.next, stderr.next];
    complaint = `${complaint}${Buffer.from(stderr.data, 'base64').toString()}`.slice(
      -MAX_COMPLAINT_LENGTH,
    );
    if (stdout.data) yield Buffer.from(stdout.data, 'base64');
    else if (!done) await sleep(NO_PROGRESS_MS);
    if (done && exit?.exitCode === 0) return;
    if (done) {
      const message = complaint.trim() || `${words[0]} ended with ${exit?.outcome}`;
      throw new OffshootError('invalid_request', message);
    }
  }
}

/** For a tool that prints nothing. */
export async function runTool(guest: Throwaway, words: string[], input?: Pieces): Promise<void> {
  const first = await toolOutput(guest, words, input).next();
  if (!first.done) throw new OffshootError('invalid_request', `${words[0]} is not the agent's own`);
}
