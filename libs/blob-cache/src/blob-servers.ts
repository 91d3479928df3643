import { createHash } from 'node:crypto';

/** How old the list may be before a request has it renewed, in the background. */
const RENEWAL_MS = 5000;
/** A server that could not be reached comes last for this long. */
const SHUNNED_MS = 15_000;

/** A replica keeps its `id`, and so its share of the blobs, when it moves to another `url`. */
export interface BlobServer {
  id: string;
  url: string;
}

/** One server's URL, or all the replicas that are alive. */
export type Locate = () => Promise<string | BlobServer[]>;

/** Which server to ask for a blob. All nodes choose alike, so that one replica caches each blob. */
export class BlobServers {
  private known: BlobServer[] = [];
  private askedAtMs = 0;
  private asking: Promise<void> | undefined;
  private readonly shunnedUntilMs = new Map<string, number>();

  constructor(
    private readonly locate: Locate,
    private readonly timeoutScale: number,
  ) {}

  get count(): number {
    return this.known.length;
  }

  has(url: string | undefined): boolean {
    return this.known.some((server) => server.url === url);
  }

  /** URLs, best first, by rendezvous hashing: a replica that leaves moves only its own share. */
  async rank(digest: string): Promise<string[]> {
    if (this.known.length === 0) await this.renew();
    else if (performance.now() - this.askedAtMs > RENEWAL_MS) void this.renewIfPossible();
    const now = performance.now();
    return this.known
      .map(({ id, url }) => ({
        url,
        shunned: Number((this.shunnedUntilMs.get(url) ?? 0) > now),
        weight: createHash('sha256').update(`${id} ${digest}`).digest().readUIntBE(0, 6),
      }))
      .sort((a, b) => a.shunned - b.shunned || b.weight - a.weight)
      .map(({ url }) => url);
  }

  shun(url: string): void {
    this.shunnedUntilMs.set(url, performance.now() + SHUNNED_MS * this.timeoutScale);
  }

  /** The old list stays after a failure, so that reads go on while NATS is away. */
  renewIfPossible(): Promise<void> {
    return this.renew().catch(() => undefined);
  }

  private renew(): Promise<void> {
    this.askedAtMs = performance.now();
    return (this.asking ??= this.locate()
      .then((found) => {
        this.known = typeof found === 'string' ? [{ id: found, url: found }] : found;
        for (const url of this.shunnedUntilMs.keys()) {
          if (!this.has(url)) this.shunnedUntilMs.delete(url);
        }
      })
      .finally(() => (this.asking = undefined)));
  }
}
