import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { JailRoot } from '../jail-root';
import { poll, type VmWatch } from '../vm-watch';
import { SOCKETS } from './command-line';
import { Qmp } from './qmp';

/** Connects to one of QEMU's sockets, once it listens there. */
export function listening(watch: VmWatch, work: JailRoot, name: string): Promise<Socket> {
  const notYet = (error: NodeJS.ErrnoException) => {
    if (['ENOENT', 'ECONNREFUSED', 'EAGAIN'].includes(error.code ?? '')) return false as const;
    throw error;
  };
  return poll(watch, 'reaching QEMU', () => work.connect(name).catch(notYet));
}

/**
 * QEMU listens before it has moved a monitor to its own thread. Two threads then read a connection
 * that comes in between, which garbles commands. Once the last monitor answers, all have been moved.
 */
export async function monitorsReady(watch: VmWatch, lastMonitor: Duplex): Promise<void> {
  await watch.during('starting QEMU', new Qmp(lastMonitor).execute('qmp_capabilities'));
  lastMonitor.destroy();
}

/** Opens QEMU's monitor, ready for commands. */
export async function greet(watch: VmWatch, work: JailRoot): Promise<Qmp> {
  const socket = await listening(watch, work, SOCKETS.qmp);
  const qmp = new Qmp(socket);
  try {
    await watch.during('reaching QEMU', qmp.execute('qmp_capabilities'));
    return qmp;
  } catch (error) {
    // QEMU takes no other connection while this one is open.
    socket.destroy();
    throw error;
  }
}
