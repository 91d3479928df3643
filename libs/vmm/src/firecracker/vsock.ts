import type { Duplex } from 'node:stream';

const MAX_GREETING_BYTES = 32;

/**
 * Asks Firecracker, over its vsock socket, for a port of the guest. Resolves with false if it
 * hangs up instead, as it does while nothing listens there. Bytes after its answer stay unread.
 */
export function requestPort(socket: Duplex, port: number): Promise<boolean> {
  return new Promise((resolve, reject) => {
    let greeting = '';
    const settle = (finish: () => void) => {
      socket.off('readable', read).off('close', refused);
      finish();
    };
    const refused = () => settle(() => resolve(false));
    const read = () => {
      for (let byte; (byte = socket.read(1) as Buffer | null);) {
        greeting += byte.toString('latin1');
        if (/^OK \d+\n$/.test(greeting)) return settle(() => resolve(true));
        if (greeting.endsWith('\n') || greeting.length >= MAX_GREETING_BYTES) {
          return settle(() => reject(new Error("Firecracker's vsock greeting is malformed")));
        }
      }
    };
    if (socket.destroyed) return resolve(false);
    socket.on('readable', read).on('close', refused);
    socket.write(`CONNECT ${port}\n`);
  });
}
