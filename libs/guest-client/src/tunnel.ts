import { randomUUID } from 'node:crypto';
import { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import type { GuestClient } from './client';
import { GuestError } from './errors';

/** A hostile guest can answer a long poll at once, and must not make us spin. */
const NO_PROGRESS_MS = 20;
const CHUNK_BYTES = 128 * 1024;
const READ_WAIT_MS = 30_000;
/** Short, because a waiting write holds part of the client's allowance for payloads. */
const WRITE_WAIT_MS = 1000;
/** Well inside the five minutes after which the agent closes a tunnel that nobody asks about. */
const KEEPALIVE_MS = 60_000;

/** A TCP connection to a loopback port in the guest. Each direction ends on its own. */
export async function openTunnel(client: GuestClient, port: number): Promise<Duplex> {
  const id = randomUUID();
  await client.call('tunnel.open', { id, port });
  let readOffset = 0;
  let writeOffset = 0;

  async function pull(): Promise<void> {
    while (!tunnel.destroyed) {
      const params = { id, offset: readOffset, maxBytes: CHUNK_BYTES, waitMs: READ_WAIT_MS };
      const { payload, eof } = await client.call('tunnel.read', params);
      readOffset += payload.length;
      if (payload.length > 0) tunnel.push(payload);
      if (eof) tunnel.push(null);
      if (eof || payload.length > 0) return;
      await sleep(NO_PROGRESS_MS);
    }
  }

  async function send(bytes: Buffer): Promise<void> {
    while (bytes.length > 0 && !tunnel.destroyed) {
      const payload = bytes.subarray(0, CHUNK_BYTES);
      const params = { id, offset: writeOffset, waitMs: WRITE_WAIT_MS };
      const { offset } = await client.call('tunnel.write', params, { payload });
      const taken = offset - writeOffset;
      if (taken < 0 || taken > payload.length) {
        throw new GuestError('protocol', 'tunnel.write reported an impossible offset');
      }
      writeOffset = offset;
      bytes = bytes.subarray(taken);
      if (taken === 0) await sleep(NO_PROGRESS_MS);
    }
  }

  const fail = (error: Error) => tunnel.destroy(error);
  // A consumer that is not reading polls nothing; an empty write at offset 0 only shows interest.
  const keepalive = setInterval(() => {
    client.call('tunnel.write', { id, offset: 0 }).catch(fail);
  }, KEEPALIVE_MS).unref();

  const tunnel: Duplex = new Duplex({
    highWaterMark: CHUNK_BYTES,
    read() {
      pull().catch(fail);
    },
    writev(chunks, done) {
      send(Buffer.concat(chunks.map(({ chunk }) => chunk as Buffer))).then(() => done(), done);
    },
    final(done) {
      client
        .call('tunnel.write', { id, offset: writeOffset, close: true })
        .then(() => done(), done);
    },
    destroy(error, done) {
      clearInterval(keepalive);
      // If the guest cannot be told, it is gone or will close the idle tunnel by itself.
      client.call('tunnel.close', { id }).catch(() => undefined);
      done(error);
    },
  });
  return tunnel;
}
