import { createConnection, isIP, type Socket } from 'node:net';
import type { ConnectionOptions } from 'nats';
import { NodeTransport } from 'nats/lib/src/node_transport.js';

export interface TransportOptions extends ConnectionOptions {
  /** The client itself keeps the reasons to itself while it tries again. */
  onDialError(error: Error): void;
}

type Address = Parameters<NodeTransport['connect']>[0];

/** One attempt of the NATS client's to connect, and its socket: made safe for a link that is cut. */
export class Transport extends NodeTransport {
  private tcp?: Socket;
  private isAbandoned = false;
  private onDialError?: (error: Error) => void;

  /** With no `host`, Node would check the certificate of an IP address against "localhost". */
  override connect(address: Address, options: TransportOptions): Promise<void> {
    const { hostname: host } = address;
    const tlsName = address.tlsName || (isIP(host) ? '' : host);
    const tls = options.tls && { ...options.tls, host };
    this.onDialError = (error) => options.onDialError(error);
    return super.connect({ ...address, tlsName }, { ...options, tls });
  }

  override dial({ hostname: host, port }: Pick<Address, 'hostname' | 'port'>): Promise<Socket> {
    return new Promise((resolve, reject) => {
      const socket = createConnection({ host, port, noDelay: true }, () => resolve(socket));
      this.tcp = socket.on('error', reject).on('close', () => reject(new Error('closed')));
    });
  }

  /**
   * An attempt that timed out must not get through when the link returns: the server would close
   * it soon, and the client would take that for the end of the connection that it has by then.
   */
  override close(error?: Error): Promise<void> {
    if (error && !this.isAbandoned) this.onDialError?.(error);
    this.isAbandoned = true;
    if (!this.connected) this.tcp?.destroy();
    return super.close(error);
  }

  /**
   * The server no longer answers. A polite close would wait for room in a full buffer, and leave
   * the kernel to deliver old requests once the link returns. A reset discards them.
   */
  override disconnect(): void {
    if (this.tcp && !this.tcp.destroyed) this.tcp.resetAndDestroy();
    else super.disconnect();
  }
}
