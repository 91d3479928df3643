import { once } from 'node:events';
import { open } from 'node:fs/promises';
import { createConnection, type Socket } from 'node:net';
import { basename, dirname } from 'node:path';

/** Connects to a Unix socket at a path of any length. Its user watches for `close`, which follows every error. */
export async function connectAt(path: string): Promise<Socket> {
  // A socket's address holds 107 bytes; going through its folder's descriptor lifts the limit.
  const folder = await open(dirname(path));
  try {
    const socket = createConnection(`/proc/self/fd/${folder.fd}/${basename(path)}`);
    await once(
      socket.on('error', () => undefined),
      'connect',
    );
    return socket;
  } finally {
    await folder.close();
  }
}
