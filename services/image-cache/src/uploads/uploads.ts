import { mkdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import {
  MAX_UPLOAD_BYTES,
  OffshootError,
  type ParsedRequestOf,
  type Upload,
} from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { Arrival } from './arrival';
import { MIN_CHARGE_BYTES, Shelf, SPENT_KEPT_MS } from './shelf';

export const DEFAULT_UPLOADS_MIB = 64 * 1024;
/** An upload that has had no bytes for this long is given up. */
export const MAX_SILENCE_MS = 10 * 60_000;
const MAX_ARRIVALS = 256;
const MAX_MANIFEST_BYTES = 4 * 2 ** 20;
const MAX_HELD = 2000;
const WRITE_BYTES = 2 ** 20;

/** Uploads that stay for as long as a job may read them. */
export interface Hold {
  /** `used` ones go soon, `bad` ones at once, and `unused` ones stay for another try. */
  release(outcome: 'used' | 'bad' | 'unused'): Promise<void>;
}

const whole = (digest: string, sizeBytes: number): Upload => ({
  digest,
  sizeBytes,
  receivedBytes: sizeBytes,
  complete: true,
});

const absent = (digest: string) =>
  new OffshootError('not_found', `there is no upload ${digest}: it was never sent, or has expired`);

/** The files that projects send for pulls and builds. Each project sees only its own. */
export class Uploads {
  private readonly arrivals = new Set<Arrival>();
  /** Those that come in pieces, by project, digest and size. */
  private readonly pieced = new Map<string, Arrival>();
  private readonly turns = new KeyedQueue();

  private constructor(
    private readonly shelf: Shelf,
    private readonly arrivalsDir: string,
    private readonly maxProjectBytes: number,
  ) {}

  static async open(
    dir: string,
    maxProjectBytes = DEFAULT_UPLOADS_MIB * 2 ** 20,
  ): Promise<Uploads> {
    const shelf = new Shelf(join(dir, 'v1'));
    await shelf.load();
    const arrivalsDir = join(dir, 'arriving');
    await rm(arrivalsDir, { recursive: true, force: true });
    await mkdir(arrivalsDir, { mode: 0o700 });
    return new Uploads(shelf, arrivalsDir, maxProjectBytes);
  }

  /** Which of these must still be sent. The others are kept for the full time from now. */
  missing(project: string, digests: string[]): string[] {
    return [...new Set(digests)].filter((digest) => !this.shelf.want(project, digest));
  }

  /** Throws `not_found` unless all of these are here. */
  require(project: string, digests: string[]): void {
    const [first] = this.missing(project, digests);
    if (first) throw absent(first);
  }

  /** Takes one piece of a file. What has arrived already is skipped. */
  write(project: string, piece: ParsedRequestOf<'upload.write'>): Promise<Upload> {
    const { digest, sizeBytes, offset } = piece;
    const key = `${project} ${digest} ${sizeBytes}`;
    return this.turns.run(key, async () => {
      const data = Buffer.from(piece.data, 'base64');
      if (offset + data.length > sizeBytes) {
        throw new OffshootError(
          'invalid_request',
          `this piece ends past the file's ${sizeBytes} bytes`,
        );
      }
      if (this.shelf.sizeOf(project, digest) === sizeBytes) {
        await this.end(this.pieced.get(key), key);
        this.shelf.want(project, digest);
        return whole(digest, sizeBytes);
      }
      const had = this.pieced.get(key)?.receivedBytes ?? 0;
      if (offset > had) {
        throw new OffshootError(
          'wrong_state',
          `${had} bytes of ${digest} are here: go on from that offset`,
        );
      }
      const arrival = this.pieced.get(key) ?? this.begin(project, digest);
      this.pieced.set(key, arrival);
      try {
        await this.reserve(arrival, sizeBytes);
        await arrival.append(data.subarray(had - offset));
        if (arrival.receivedBytes === sizeBytes) await this.shelve(arrival);
      } catch (error) {
        await this.end(arrival, key);
        throw error;
      }
      const { receivedBytes } = arrival;
      if (receivedBytes === sizeBytes) await this.end(arrival, key);
      return { digest, sizeBytes, receivedBytes, complete: receivedBytes === sizeBytes };
    });
  }

  /** Takes a whole file. If `body` throws or is refused, nothing of it stays. */
  async receive(
    project: string,
    digest: string,
    body: AsyncIterable<Uint8Array>,
    announcedBytes = 0,
  ): Promise<Upload> {
    const arrival = this.begin(project, digest);
    try {
      await this.reserve(arrival, announcedBytes);
      for await (const bytes of gathered(body)) {
        await this.reserve(arrival, arrival.receivedBytes + bytes.length);
        await arrival.append(bytes);
      }
      await this.shelve(arrival);
      return whole(digest, arrival.receivedBytes);
    } finally {
      await this.end(arrival);
    }
  }

  /** Fails with `not_found`. The file stays until `work` has ended. */
  async use<T>(project: string, digest: string, work: (path: string) => Promise<T>): Promise<T> {
    if (this.shelf.sizeOf(project, digest) === undefined) throw absent(digest);
    const unpin = this.shelf.pin(project, digest);
    try {
      return await work(this.shelf.pathOf(project, digest));
    } finally {
      await unpin();
    }
  }

  /** Holds these uploads, and those that a manifest among them names. */
  async hold(project: string, digests: string[]): Promise<Hold> {
    const sinceMs = Date.now();
    const pins = new Map(digests.map((digest) => [digest, this.shelf.pin(project, digest)]));
    // A map's iterator also visits what is added meanwhile.
    for (const held of pins.keys()) {
      for (const digest of await this.namedIn(project, held)) {
        if (pins.has(digest) || pins.size >= MAX_HELD) continue;
        if (this.shelf.sizeOf(project, digest) === undefined) continue;
        pins.set(digest, this.shelf.pin(project, digest));
      }
    }
    return {
      release: async (outcome) => {
        for (const [digest, unpin] of pins) {
          if (outcome === 'unused') this.shelf.want(project, digest);
          else this.shelf.spend(project, digest, sinceMs, outcome === 'used' ? SPENT_KEPT_MS : 0);
          await unpin();
        }
      },
    };
  }

  /** Removes what has expired, and the pieces of uploads that were given up. */
  async sweep(): Promise<void> {
    await this.shelf.sweep();
    for (const [key, arrival] of this.pieced) {
      const isIdle = !this.turns.busy(key) && Date.now() - arrival.lastWriteMs > MAX_SILENCE_MS;
      if (isIdle) await this.end(arrival, key);
    }
  }

  private async namedIn(project: string, digest: string): Promise<string[]> {
    if ((this.shelf.sizeOf(project, digest) ?? Infinity) > MAX_MANIFEST_BYTES) return [];
    // The job itself reports a file that cannot be read.
    const text = await readFile(this.shelf.pathOf(project, digest), 'latin1').catch(() => '');
    return /^.{0,3}\s*\{/.test(text) ? (text.match(/sha256:[0-9a-f]{64}/g) ?? []) : [];
  }

  private arrivalsOf(project: string): Arrival[] {
    return [...this.arrivals].filter((each) => each.project === project);
  }

  private begin(project: string, digest: string): Arrival {
    if (this.arrivalsOf(project).length >= MAX_ARRIVALS) {
      throw new OffshootError(
        'limit_exceeded',
        `a project has at most ${MAX_ARRIVALS} unfinished uploads`,
      );
    }
    const arrival = new Arrival(this.arrivalsDir, project, digest);
    this.arrivals.add(arrival);
    return arrival;
  }

  private async reserve(arrival: Arrival, sizeBytes: number): Promise<void> {
    const { project } = arrival;
    const maxBytes = Math.min(MAX_UPLOAD_BYTES, this.maxProjectBytes);
    if (sizeBytes > maxBytes) {
      throw new OffshootError('too_large', `an upload holds at most ${maxBytes} bytes`);
    }
    const charge = Math.max(sizeBytes, MIN_CHARGE_BYTES);
    if (charge <= arrival.reservedBytes) return;
    const fits = () =>
      this.arrivalsOf(project).reduce(
        (sum, each) => sum + (each === arrival ? charge : each.reservedBytes),
        this.shelf.chargedBytes(project),
      ) <= this.maxProjectBytes;
    await this.shelf.makeRoom(project, fits);
    if (!fits()) {
      throw new OffshootError(
        'limit_exceeded',
        `a project's uploads hold at most ${this.maxProjectBytes} bytes in all; each goes once its job is done, or after an hour`,
      );
    }
    arrival.reservedBytes = charge;
  }

  private async shelve(arrival: Arrival): Promise<void> {
    await arrival.verify();
    await this.shelf.add(arrival.project, arrival.digest, arrival.path, arrival.receivedBytes);
  }

  private async end(arrival: Arrival | undefined, key = ''): Promise<void> {
    if (!arrival) return;
    this.pieced.delete(key);
    this.arrivals.delete(arrival);
    await arrival.remove();
  }
}

/** Joins a socket's small pieces, so that each write is worth opening the file for. */
async function* gathered(body: AsyncIterable<Uint8Array>): AsyncGenerator<Buffer> {
  let pieces: Uint8Array[] = [];
  let bytes = 0;
  for await (const piece of body) {
    pieces.push(piece);
    if ((bytes += piece.length) < WRITE_BYTES) continue;
    yield Buffer.concat(pieces);
    [pieces, bytes] = [[], 0];
  }
  if (bytes > 0) yield Buffer.concat(pieces);
}
