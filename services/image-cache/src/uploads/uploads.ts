import { mkdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  imageCacheCalls,
  MAX_UPLOAD_BYTES,
  OffshootError,
  type ParsedRequestOf,
  type Upload,
} from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import { KeyedQueue } from '@offshoot/service';
import { gathered } from '../gathered';
import { patiently } from '../patience';
import type { Replicas } from '../replicas';
import { Arrival } from './arrival';
import { MIN_CHARGE_BYTES, PIN_MS, SPENT_KEPT_MS, UploadLedger } from './ledger';
import { adoptOlderUploads } from './older-uploads';
import { absent, Shelf, type ShelfParts } from './shelf';

export const DEFAULT_UPLOADS_MIB = 64 * 1024;
/** An upload that has had no bytes for this long is given up. */
export const MAX_SILENCE_MS = 10 * 60_000;
const MAX_MANIFEST_BYTES = 4 * 2 ** 20;
const MAX_HELD = 2000;
const KEPT_AFTER = { used: SPENT_KEPT_MS, bad: 0, unused: null };

type Piece = ParsedRequestOf<'upload.write'>;

export interface UploadsParts extends Omit<ShelfParts, 'ledger'> {
  dir: string;
  maxProjectBytes: number;
  redis: Redis;
  bus: Pick<Bus, 'call'>;
  replicas: Pick<Replicas, 'id' | 'life'>;
}

/** Uploads that stay for as long as a job may read them. */
export interface Hold {
  /** `used` ones go soon, `bad` ones at once, and `unused` ones stay for another try. */
  release(outcome: keyof typeof KEPT_AFTER): Promise<void>;
}

const whole = (digest: string, sizeBytes: number): Upload => ({
  digest,
  sizeBytes,
  receivedBytes: sizeBytes,
  complete: true,
});

const nameOf = ({ digest, sizeBytes }: Piece) => `${digest} ${sizeBytes}`;

/** The files that projects send for pulls and builds, through any replica. Each project sees only its own. */
export class Uploads {
  /** Those that come in pieces, by project and name. */
  private readonly pieced = new Map<string, Arrival>();
  /** Those whose room is still to give back, since Redis was away. */
  private readonly unreleased = new Set<Arrival>();
  private readonly holds = new Set<{ project: string; holder: string; digests: Set<string> }>();
  private readonly turns = new KeyedQueue();
  private readonly ledger: UploadLedger;
  private readonly shelf: Shelf;
  private readonly arrivalsDir: string;
  private readonly openedMs = Date.now();
  private adoption = Promise.resolve();

  private constructor(private readonly parts: UploadsParts) {
    this.arrivalsDir = join(parts.dir, 'arriving');
    this.ledger = new UploadLedger(parts.redis, parts.replicas, parts.maxProjectBytes);
    this.shelf = new Shelf(join(parts.dir, 'copies'), this.arrivalsDir, {
      ...parts,
      ledger: this.ledger,
    });
  }

  static async open(parts: UploadsParts): Promise<Uploads> {
    const uploads = new Uploads(parts);
    await uploads.shelf.load();
    await rm(uploads.arrivalsDir, { recursive: true, force: true });
    await mkdir(uploads.arrivalsDir, { mode: 0o700 });
    uploads.adoption = adoptOlderUploads(join(parts.dir, 'v1'), uploads, parts.stopped).catch(
      (err: unknown) =>
        parts.log.warn({ err }, "an earlier release's uploads wait for the next start"),
    );
    return uploads;
  }

  /** Which of these must still be sent. The others are kept for the full time from now. */
  async missing(project: string, digests: string[]): Promise<string[]> {
    await this.adoption;
    const distinct = [...new Set(digests)];
    const areThere = await this.ledger.want(project, distinct);
    return distinct.filter((_, index) => !areThere[index]);
  }

  /** Throws `not_found` unless all of these are there. */
  async require(project: string, digests: string[]): Promise<void> {
    const [first] = await this.missing(project, digests);
    if (first) throw absent(first);
  }

  /** Takes one piece of a file, or passes it to the replica that has the pieces before it. */
  async write(project: string, piece: Piece): Promise<Upload> {
    const { digest, sizeBytes, offset, data } = piece;
    const { bus, replicas } = this.parts;
    if (offset + Buffer.byteLength(data, 'base64') > sizeBytes) {
      throw new OffshootError(
        'invalid_request',
        `this piece ends past the file's ${sizeBytes} bytes`,
      );
    }
    if (await this.isWhole(project, piece)) return whole(digest, sizeBytes);
    const taker = await this.ledger.begin(project, nameOf(piece));
    if (taker === replicas.id) return this.writeHere(project, piece);
    await this.turns.run(`${project} ${nameOf(piece)}`, () =>
      this.endPieces(project, nameOf(piece)),
    );
    try {
      return await bus.call(imageCacheCalls.writeUpload, { project, piece }, taker);
    } catch (error) {
      if (!hasCode(error, 'unavailable')) throw error;
      if ((await this.ledger.begin(project, nameOf(piece), taker)) !== replicas.id) throw error;
      return this.writeHere(project, piece);
    }
  }

  /** What has arrived already is skipped. */
  writeHere(project: string, piece: Piece): Promise<Upload> {
    const { digest, sizeBytes, offset } = piece;
    const name = nameOf(piece);
    const key = `${project} ${name}`;
    return this.turns.run(key, async () => {
      const arrival = this.pieced.get(key) ?? new Arrival(this.arrivalsDir, project, digest, name);
      this.pieced.set(key, arrival);
      const had = arrival.receivedBytes;
      let goesOn = had > 0;
      try {
        // A twin may have ended while this piece waited for its turn.
        if (had === 0 && (await this.isWhole(project, piece))) return whole(digest, sizeBytes);
        if (offset > had) {
          throw new OffshootError(
            'wrong_state',
            `${had} bytes of ${digest} are here: go on from that offset`,
          );
        }
        goesOn = false;
        await this.reserve(arrival, sizeBytes);
        await arrival.append(Buffer.from(piece.data, 'base64').subarray(had - offset));
        const { receivedBytes } = arrival;
        if (receivedBytes === sizeBytes) await this.shelve(arrival);
        goesOn = receivedBytes < sizeBytes;
        return { digest, sizeBytes, receivedBytes, complete: !goesOn };
      } finally {
        if (!goesOn) await this.endPieces(project, name);
      }
    });
  }

  /** Takes a whole file. If `body` throws or is refused, nothing of it stays. */
  async receive(
    project: string,
    digest: string | undefined,
    body: AsyncIterable<Uint8Array>,
    announcedBytes = 0,
  ): Promise<Upload> {
    const arrival = new Arrival(this.arrivalsDir, project, digest);
    try {
      await this.ledger.begin(project, arrival.name);
      await this.reserve(arrival, announcedBytes);
      for await (const bytes of gathered(body)) {
        await this.reserve(arrival, arrival.receivedBytes + bytes.length);
        await arrival.append(bytes);
      }
      await this.shelve(arrival);
      return whole(arrival.digest, arrival.receivedBytes);
    } finally {
      await this.end(arrival);
    }
  }

  /** Fails with `not_found`. The file stays until `work` has ended. */
  use<T>(project: string, digest: string, work: (path: string) => Promise<T>): Promise<T> {
    return this.shelf.use(project, digest, work);
  }

  /** Holds these uploads for the job `holder`, and those that a manifest among them names. */
  async hold(project: string, holder: string, digests: string[]): Promise<Hold> {
    if (digests.length === 0) return { release: () => Promise.resolve() };
    await this.adoption;
    const sinceMs = Date.now();
    const hold = { project, holder, digests: new Set<string>() };
    for (let found = digests; found.length > 0;) {
      const added = [...new Set(found)]
        .filter((digest) => !hold.digests.has(digest))
        .slice(0, MAX_HELD - hold.digests.size);
      const entries = await patiently(this.parts.stopped, async () => {
        await this.ledger.pin(project, holder, added);
        return this.ledger.find(project, added);
      });
      found = [];
      for (const [index, digest] of added.entries()) {
        hold.digests.add(digest);
        if ((entries[index]?.sizeBytes ?? Infinity) > MAX_MANIFEST_BYTES) continue;
        found = found.concat(await this.namedIn(project, digest));
      }
    }
    this.holds.add(hold);
    return {
      release: async (outcome) => {
        this.holds.delete(hold);
        await this.shelf.discard(
          await this.ledger.unpin(project, holder, [...hold.digests], sinceMs, KEPT_AFTER[outcome]),
        );
      },
    };
  }

  /** Renews what jobs hold. Removes what has expired, and the pieces of uploads that were given up. */
  async sweep(): Promise<void> {
    for (const { project, holder, digests } of this.holds)
      await this.ledger.pin(project, holder, [...digests]);
    for (const arrival of [...this.unreleased]) {
      const key = `${arrival.project} ${arrival.name}`;
      this.unreleased.delete(arrival);
      if (!this.pieced.has(key)) await this.end(arrival);
    }
    for (const [key, { project, name, lastWriteMs }] of this.pieced) {
      const isIdle = !this.turns.busy(key) && Date.now() - lastWriteMs > MAX_SILENCE_MS;
      if (isIdle) await this.endPieces(project, name);
    }
    // A job that a restart cut off must have time to pin its uploads again.
    if (Date.now() - this.openedMs < PIN_MS) return;
    for await (const removed of this.ledger.expire()) await this.shelf.discard(removed);
    await this.shelf.removeStaleCopies();
  }

  removeOrphans(): Promise<void> {
    return this.shelf.removeOrphans();
  }

  private async isWhole(project: string, { digest, sizeBytes }: Piece): Promise<boolean> {
    const [entry] = await this.ledger.find(project, [digest]);
    return entry?.sizeBytes === sizeBytes && (await this.missing(project, [digest])).length === 0;
  }

  private async namedIn(project: string, digest: string): Promise<string[]> {
    const text = await this.use(project, digest, (path) => readFile(path, 'latin1'));
    return /^.{0,3}\s*\{/.test(text) ? (text.match(/sha256:[0-9a-f]{64}/g) ?? []) : [];
  }

  private async reserve(arrival: Arrival, sizeBytes: number): Promise<void> {
    const { maxProjectBytes } = this.parts;
    const maxBytes = Math.min(MAX_UPLOAD_BYTES, maxProjectBytes);
    if (sizeBytes > maxBytes) {
      throw new OffshootError('too_large', `an upload holds at most ${maxBytes} bytes`);
    }
    const charge = Math.max(sizeBytes, MIN_CHARGE_BYTES);
    if (charge <= arrival.reservedBytes) return;
    const { fits, removed } = await this.ledger.reserve(arrival.project, arrival.name, charge);
    await this.shelf.discard(removed);
    if (!fits) {
      throw new OffshootError(
        'limit_exceeded',
        `a project's uploads hold at most ${maxProjectBytes} bytes in all; each goes once its job is done, or after an hour`,
      );
    }
    arrival.reservedBytes = charge;
  }

  private async shelve(arrival: Arrival): Promise<void> {
    await arrival.verify();
    // Its room is lost if this replica has seemed dead meanwhile.
    arrival.reservedBytes = 0;
    await patiently(this.parts.stopped, () => this.reserve(arrival, arrival.receivedBytes));
    await this.shelf.add(arrival);
  }

  private async endPieces(project: string, name: string): Promise<void> {
    const arrival = this.pieced.get(`${project} ${name}`);
    this.pieced.delete(`${project} ${name}`);
    if (arrival) await this.end(arrival);
  }

  private async end(arrival: Arrival): Promise<void> {
    await this.ledger.end(arrival.project, arrival.name).catch(() => this.unreleased.add(arrival));
    await arrival.remove();
  }
}
