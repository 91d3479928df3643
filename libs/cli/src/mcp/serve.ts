import { StdioServerTransport } from '@modelcontextprotocol/sdk/server/stdio.js';
import type { Offshoot } from '@offshoot/sdk';
import { openOffshoot } from '../calls';
import { note } from '../output';
import { createServer } from './server';

interface Settings {
  version: string;
  /** Runs before the first tool does, so that the handshake waits for no stack. */
  prepare(this: void): Promise<void>;
  signal: AbortSignal;
}

/** Serves until stdin ends or `signal` aborts. Calls in flight are then cancelled. */
export async function serve({ version, prepare, signal }: Settings): Promise<void> {
  let opening: Promise<Offshoot> | undefined;
  const open = async () => {
    try {
      await prepare();
      return await openOffshoot();
    } catch (error) {
      opening = undefined;
      throw error;
    }
  };
  const { server, idle } = createServer(version, () => (opening ??= open()));
  const ended = new Promise<void>((resolve) => {
    server.server.onclose = resolve;
    process.stdin.once('end', resolve);
    signal.addEventListener('abort', () => resolve());
  });
  server.server.onerror = (error) => note(error.message);
  await server.connect(new StdioServerTransport());
  if (!signal.aborted) await ended;
  await server.close();
  await idle();
  await (await opening)?.close();
  signal.throwIfAborted();
}
