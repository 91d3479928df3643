import { createWriteStream } from 'node:fs';
import { readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { BlobClient, Origin } from '@offshoot/blob-cache';
import { blobRef, hasCode, OffshootError, token, type BlobRef } from '@offshoot/contracts';
import { makeDirDurably } from '@offshoot/durable-fs';
import { delay, KeyedQueue } from '@offshoot/service';
import * as z from 'zod';
import type { Staging } from './staging';

/** As long as a read waits for image-cache. */
const LENDER_OUTAGE_MS = 180_000;
const RETRY_MS = 250;

/** A stored format. Only running guests depend on a loan, so it is not synced. */
const loanFile = z.object({ version: z.literal(1), blob: blobRef, nodeId: token });
type Loan = z.infer<typeof loanFile>;

export interface LoanParts {
  staging: Staging;
  /** Reads through image-cache, and rides out an outage. */
  store: Origin;
  /** These two give up soon. */
  storeHas: (blob: BlobRef) => Promise<boolean>;
  lender: (nodeId: string) => Pick<BlobClient, 'origin'>;
  timeoutScale: number;
}

/** Blobs that guests here read from another node, because the object store did not have them yet. */
export class Loans {
  private readonly loans = new Map<string, Loan>();
  private readonly turns = new KeyedQueue();

  private constructor(
    private readonly dir: string,
    private readonly parts: LoanParts,
  ) {}

  static async open(dir: string, parts: LoanParts): Promise<Loans> {
    const loans = new Loans(dir, parts);
    await makeDirDurably(dir);
    for (const name of await readdir(dir)) {
      try {
        const loan = loanFile.parse(JSON.parse(await readFile(join(dir, name), 'utf8')));
        loans.loans.set(loan.blob.digest, loan);
      } catch {
        // Torn by a crash, before its guest had started.
        await rm(join(dir, name), { force: true });
      }
    }
    return loans;
  }

  /** Wherever a blob is now: staged here, with its lender, or in the object store. */
  readonly origin: Origin = (...request) => this.read(...request);

  async borrow(blob: BlobRef, nodeId: string): Promise<void> {
    if (this.loans.get(blob.digest)?.nodeId === nodeId) return;
    const loan = { version: 1, blob, nodeId } as const;
    await writeFile(this.pathOf(blob.digest), JSON.stringify(loan));
    this.loans.set(blob.digest, loan);
  }

  /**
   * Ends this node's dependence on others for these layers: each is then in the object store, or
   * staged here. So an acknowledged snapshot needs no node but its own.
   */
  async settle(layers: { digest?: string }[]): Promise<void> {
    const borrowed = layers.flatMap(({ digest = '' }) => (this.loans.has(digest) ? [digest] : []));
    await Promise.all(borrowed.map((digest) => this.turns.run(digest, () => this.own(digest))));
  }

  /** Forgets the loans that no guest needs any more. */
  async sweep(isHeld: (digest: string) => boolean): Promise<void> {
    for (const digest of this.loans.keys()) if (!isHeld(digest)) await this.end(digest);
  }

  private async own(digest: string): Promise<void> {
    const { staging, lender, storeHas } = this.parts;
    const loan = this.loans.get(digest);
    if (!loan) return;
    const { blob, nodeId } = loan;
    const whole = () =>
      lender(nodeId).origin(blob, 0, blob.sizeBytes, new AbortController().signal);
    const copy = (path: string) => pipeline(whole, createWriteStream(path, { mode: 0o600 }));
    try {
      if (!staging.has(digest)) await staging.add(copy, blob);
    } catch (error) {
      if (!(error instanceof OffshootError)) throw error;
      // A lender drops its copy once it is uploaded, so the store need not be up to confirm that.
      const stored = await storeHas(blob).catch(() => error.code === 'not_found');
      if (!stored) throw outOfReach(nodeId, error);
    }
    await this.end(digest);
  }

  private async *read(...[blob, start, length, signal, fresh]: Parameters<Origin>) {
    const { staging, store, timeoutScale } = this.parts;
    const end = start + length;
    const deadlineMs = performance.now() + LENDER_OUTAGE_MS * timeoutScale;
    let offset = start;
    for (;;) {
      const staged = await staging.read(blob, offset, end - offset);
      const loan = this.loans.get(blob.digest);
      if (staged || !loan) {
        yield* staged ?? store(blob, offset, end - offset, signal, fresh);
        return;
      }
      try {
        const lent = this.parts.lender(loan.nodeId).origin(blob, offset, end - offset, signal);
        for await (const piece of lent) {
          offset += piece.length;
          yield piece;
        }
        return;
      } catch (error) {
        signal.throwIfAborted();
        const uploaded =
          hasCode(error, 'not_found') || (await this.parts.storeHas(blob).catch(() => false));
        if (uploaded) await this.end(blob.digest);
        else if (hasCode(error, 'corrupt') || performance.now() > deadlineMs) {
          throw outOfReach(loan.nodeId, OffshootError.from(error));
        } else await delay(RETRY_MS, signal);
      }
    }
  }

  private async end(digest: string): Promise<void> {
    this.loans.delete(digest);
    await rm(this.pathOf(digest), { force: true });
  }

  private pathOf(digest: string): string {
    return join(this.dir, digest.slice('sha256:'.length));
  }
}

function outOfReach(nodeId: string, cause: OffshootError): OffshootError {
  const where = `a layer that node ${nodeId} had not uploaded yet`;
  return hasCode(cause, 'not_found', 'corrupt')
    ? new OffshootError('corrupt', `${where} is damaged or gone`, { cause })
    : new OffshootError('unavailable', `${where} is out of reach`, { cause });
}
