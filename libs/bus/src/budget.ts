import { OffshootError } from '@offshoot/contracts';

const MAX_REQUESTS = 20_000;
const MAX_BYTES = 256 * 2 ** 20;

/** Bounds the requests that a service holds, so that a flood is refused rather than queued. */
export class Budget {
  private requests = 0;
  private bytes = 0;

  async within<T>(bytes: number, work: () => Promise<T>): Promise<T> {
    if (this.requests >= MAX_REQUESTS || this.bytes + bytes > MAX_BYTES) {
      throw new OffshootError('limit_exceeded', 'too many requests are in flight');
    }
    this.requests++;
    this.bytes += bytes;
    try {
      return await work();
    } finally {
      this.requests--;
      this.bytes -= bytes;
    }
  }
}
