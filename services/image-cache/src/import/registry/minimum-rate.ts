import { OffshootError } from '@offshoot/contracts';
import type { Bytes } from '@offshoot/oci';

const MIN_BYTES_PER_WINDOW = 2 ** 20;

/** Ends a download that crawls, over all its tries. Time that its reader takes does not count. */
export class MinimumRate {
  private waitedMs = 0;
  private gainedBytes = 0;

  constructor(private readonly windowMs: number) {}

  async *watch(body: Bytes, host: string): AsyncGenerator<Uint8Array> {
    let askedAtMs = performance.now();
    try {
      for await (const chunk of body) {
        this.waitedMs += performance.now() - askedAtMs;
        this.gainedBytes += chunk.length;
        if (this.gainedBytes >= MIN_BYTES_PER_WINDOW) this.waitedMs = this.gainedBytes = 0;
        if (this.waitedMs > this.windowMs) {
          const message = `${host} is too slow: it sent less than 1 MiB in ${this.windowMs / 1000} s`;
          throw new OffshootError('unavailable', message, { retryable: false });
        }
        yield chunk;
        askedAtMs = performance.now();
      }
    } catch (error) {
      this.waitedMs += performance.now() - askedAtMs;
      throw error;
    }
  }
}
