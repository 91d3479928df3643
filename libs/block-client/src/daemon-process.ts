import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import type { BlobSupplier } from './blobs';
import { BlockdError } from './errors';
import { parseReply, resultOf } from './protocol';
import { supply } from './supply';

const START_TIMEOUT_MS = 120_000;
export const STOP_TIMEOUT_MS = 60_000;
export const STDERR_TAIL_CHARS = 2000;

export interface DaemonProcess {
  pid: number;
  /** Resolves with the cause once the process has ended; never rejects. */
  exited: Promise<string>;
  stop(): Promise<void>;
}

/** Spawns `blockd serve` and resolves once it accepts requests. */
export async function spawnDaemon(
  binary: string,
  args: string[],
  onLog?: (line: string) => void,
  blobs?: BlobSupplier,
): Promise<DaemonProcess> {
  // In its own group, so that Ctrl-C leaves it serving while its owner pauses the guests. Unless
  // it lingers, it cannot outlive us: it exits when the pipe on its stdin closes.
  const child = spawn(binary, ['serve', ...args], { detached: true, stdio: 'pipe' });
  // A supply may end after blockd has, which `exited` reports.
  child.stdin.on('error', () => undefined);
  let stderrTail = '';
  createInterface({ input: child.stderr }).on('line', (line) => {
    stderrTail = `${stderrTail}\n${line}`.slice(-STDERR_TAIL_CHARS);
    onLog?.(line);
  });
  const exited = new Promise<string>((resolve) => {
    child.on('error', (error) => resolve(`blockd could not run: ${error.message}`));
    child.on('close', (code, signal) => {
      const how = signal ? `was killed by ${signal}` : `exited with code ${code}`;
      resolve(`blockd ${how}${stderrTail}`);
    });
  });
  const stop = async () => {
    child.kill('SIGTERM');
    const timer = setTimeout(() => child.kill('SIGKILL'), STOP_TIMEOUT_MS);
    await exited;
    clearTimeout(timer);
  };

  const timer = setTimeout(() => child.kill('SIGKILL'), START_TIMEOUT_MS);
  try {
    const lines = createInterface({ input: child.stdout });
    const greeting = once(lines, 'line');
    const line = await Promise.race([greeting.then(([first]) => String(first)), exited]);
    const reply = parseReply(line);
    if (!reply || child.pid === undefined) throw new BlockdError('unavailable', line);
    resultOf(reply);
    if (blobs) supply(blobs, lines, child.stdin, onLog);
    return { pid: child.pid, exited, stop };
  } catch (error) {
    await stop();
    throw error;
  } finally {
    clearTimeout(timer);
  }
}
