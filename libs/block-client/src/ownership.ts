import { readFileSync, readlinkSync } from 'node:fs';
import type { Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import type { LingeringOptions } from './blockd';
import { Connection } from './connection';
import { STDERR_TAIL_CHARS, STOP_TIMEOUT_MS, type DaemonProcess } from './daemon-process';
import { BlockdError } from './errors';
import { connectAt } from './socket';
import { supply } from './supply';

const PINGS_PER_SILENCE = 20;
const EXIT_POLL_MS = 10;

/** Undefined once all of a process's threads have ended, even if nobody has reaped it. */
function startTime(pid: number): string | undefined {
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
    const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
    return fields[0] === 'Z' && fields[17] === '1' ? undefined : fields[19];
  } catch {
    // There is no such process.
    return undefined;
  }
}

/** Calls `onSilent` if pings go unanswered. It counts its own ticks, and so not a stop of this process. */
function heed(connection: Connection, silenceMs: number, onSilent: () => void): void {
  let missed = 0;
  const timer = setInterval(() => {
    if (missed === PINGS_PER_SILENCE) onSilent();
    if (missed++ > 0) return;
    connection.call('ping', {}).then(
      () => (missed = 0),
      // The connection has ended, which is reported on its own.
      () => undefined,
    );
  }, silenceMs / PINGS_PER_SILENCE).unref();
  void connection.closed.then(() => clearInterval(timer));
}

async function own(connection: Connection, { frontEnd, silenceMs }: LingeringOptions) {
  type Found = { pid: number; frontEnd: string; revision?: number };
  const found = await connection.call<Found>('own', {}, silenceMs);
  if (found.frontEnd !== frontEnd) {
    throw new BlockdError('invalid', `blockd serves through ${found.frontEnd}, not ${frontEnd}`);
  }
  // New VMMs are given its mount, and it is given their process ids.
  for (const kind of ['mnt', 'pid']) {
    if (readlinkSync(`/proc/${found.pid}/ns/${kind}`) === readlinkSync(`/proc/self/ns/${kind}`))
      continue;
    throw new BlockdError('invalid', `blockd runs in another ${kind} namespace`);
  }
  return { pid: found.pid, revision: found.revision ?? 1 };
}

/**
 * Becomes the owner of the blockd that lingers at `socket`: its client, its supplier and the reader
 * of its log. `childExit` says how it ended, which only its parent can know.
 */
export async function takeOver(
  socket: string,
  options: LingeringOptions,
  childExit?: Promise<string>,
): Promise<{ daemon: DaemonProcess; connection: Connection; revision: number }> {
  const { blobs, onLog, silenceMs } = options;
  const connection = await Connection.open(socket).catch((cause: unknown) => {
    throw new BlockdError('not_found', 'blockd has ended', { cause });
  });
  const streams: Socket[] = [];
  void connection.closed.then(() => streams.forEach((stream) => stream.end()));
  const open = async (role: 'log' | 'supply') => {
    const stream = await connectAt(socket);
    streams.push(stream);
    stream.write(`${role}\n`);
    // A stream breaks only when blockd ends, or takes another owner.
    return { stream, lines: createInterface({ input: stream }).on('error', () => undefined) };
  };

  let logTail = '';
  let pid: number, revision: number;
  try {
    (await open('log')).lines.on('line', (line) => {
      logTail = `${logTail}\n${line}`.slice(-STDERR_TAIL_CHARS);
      onLog?.(line);
    });
    // First, since a request of the earlier owner's, which `own` waits for, may need a chunk.
    if (blobs) {
      const { stream, lines } = await open('supply');
      supply(blobs, lines, stream, onLog);
    }
    ({ pid, revision } = await own(connection, options));
  } catch (error) {
    connection.fail('it was not taken over');
    for (const stream of streams) stream.destroy();
    throw error;
  }

  const started = startTime(pid);
  const isRunning = () => started !== undefined && startTime(pid) === started;
  const signal = (name: NodeJS.Signals) => {
    try {
      if (isRunning()) process.kill(pid, name);
    } catch {
      // It has ended since we looked.
    }
  };
  let silent: string | undefined;
  heed(connection, silenceMs, () => {
    silent = `blockd did not answer for ${silenceMs / 1000} s, and was killed`;
    signal('SIGKILL');
    connection.fail(silent);
  });
  const exited = connection.closed.then(async () => {
    // One that is stuck in the kernel may never end, and its guests must not wait for that.
    if (silent) return silent;
    // It is of no use without this connection, if it is not ending already.
    const timer = setTimeout(signal, silenceMs, 'SIGKILL');
    while (isRunning()) await sleep(EXIT_POLL_MS);
    clearTimeout(timer);
    return `${(await childExit) ?? 'blockd ended'}${logTail}`;
  });
  const stop = async () => {
    signal('SIGTERM');
    const timer = setTimeout(signal, STOP_TIMEOUT_MS, 'SIGKILL');
    await exited;
    clearTimeout(timer);
  };
  return { daemon: { pid, exited, stop }, connection, revision };
}
