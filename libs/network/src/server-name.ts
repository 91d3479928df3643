import { Duplex } from 'node:stream';
import { createSecureContext, TLSSocket } from 'node:tls';

const MAX_HELLO_BYTES = 64 * 1024;
const secureContext = createSecureContext();

/**
 * The name in a TLS client's hello, or undefined if it gives none. OpenSSL reads a copy of the bytes,
 * which are then put back, so the handshake can still be passed on or answered.
 */
export function serverNameOf(client: Duplex): Promise<string | undefined> {
  const seen: Buffer[] = [];
  let seenBytes = 0;
  const copy = new Duplex({ read() {}, write: (_bytes, _encoding, done) => done() });
  return new Promise((resolve) => {
    let isSettled = false;
    const settle = (name?: string) => {
      if (isSettled) return;
      isSettled = true;
      client.off('data', take).off('close', giveUp).pause();
      if (name !== undefined) client.unshift(Buffer.concat(seen));
      // Not from within its own callback.
      setImmediate(() => reader.destroy());
      resolve(name);
    };
    const giveUp = () => settle();
    const take = (bytes: Buffer) => {
      seen.push(bytes);
      if ((seenBytes += bytes.length) > MAX_HELLO_BYTES) return giveUp();
      copy.push(bytes);
    };
    const reader = new TLSSocket(copy, { isServer: true, secureContext, SNICallback: settle });
    reader.on('error', giveUp).on('_tlsError', giveUp).on('close', giveUp);
    client.on('data', take).once('close', giveUp);
  });
}
