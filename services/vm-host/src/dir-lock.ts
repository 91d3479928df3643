import { once } from 'node:events';
import { stat } from 'node:fs/promises';
import { createServer } from 'node:net';
import { UnusableError } from '@offshoot/service';

/**
 * Claims a folder for the life of this process. A second vm-host would take the first one's guests
 * for orphans. The lock is an abstract socket, which the kernel frees however the process ends.
 */
export async function lockDir(dir: string): Promise<void> {
  const { dev, ino } = await stat(dir, { bigint: true });
  const server = createServer((socket) => socket.destroy()).unref();
  try {
    await once(server.listen(`\0offshoot-node-${dev}-${ino}`), 'listening');
  } catch (cause) {
    throw new UnusableError(`another vm-host is using ${dir}`, { cause });
  }
}
