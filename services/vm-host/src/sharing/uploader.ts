import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  layersOf,
  OffshootError,
  snapshotStoreCalls,
  type BlobRef,
  type PortableSnapshot,
} from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { counter, inSpan, type Logger } from '@offshoot/telemetry';
import { explaining } from '../failures';
import type { Snapshot } from '../storage/device-state';
import type { Layers } from '../storage/layers';
import type { Snapshots } from '../storage/snapshots';
import { Backlog } from './backlog';
import type { Exporter } from './exporter';
import type { Staging } from './staging';

/** While the store is away, staged copies must not fill the disk. */
const MAX_STAGED = 32;
/** An upload starts programs, which would hold up the reply to the capture that made its snapshot. */
const REPLY_FIRST_MS = 20;

const uploadedBytes = counter('offshoot.node.upload.bytes', 'Bytes of layers sent to the store');

export interface UploaderParts {
  bus: Pick<Bus, 'call'>;
  /** Where this node serves its staged blobs. */
  url: string;
  nodeDir: string;
  layers: Layers;
  snapshots: Snapshots;
  staging: Staging;
  exporter: Pick<Exporter, 'export'>;
  /** Deletes the node's copy of a snapshot. */
  drop(snapshotId: string): Promise<void>;
  log: Logger;
}

/**
 * Brings this node's snapshots to the object store: layers first, and the manifest last. What is
 * left to do follows from the node's files, so it goes on after a crash.
 */
export class Uploader {
  readonly backlog: Backlog;
  private readonly turns = new KeyedQueue();

  constructor(private readonly parts: UploaderParts) {
    const { staging, snapshots, log } = parts;
    this.backlog = new Backlog(log);
    staging.follow((blob) => this.backlog.add(blob.digest, { run: () => this.send(blob) }));
    for (const { id } of snapshots.oldestFirst()) this.add(id);
  }

  add(id: string): void {
    const { snapshots, staging, nodeDir } = this.parts;
    if (snapshots.isStored(id)) return;
    const run = () =>
      inSpan('upload snapshot', () => this.upload(id)).catch(explaining('the upload', nodeDir));
    const ready = () => staging.count < MAX_STAGED || !snapshots.find(id);
    this.backlog.add(choreOf(id), { run, ready }, REPLY_FIRST_MS);
  }

  /** Fails with `not_found` if the node drops the snapshot before it is stored. */
  async wait(id: string, waitMs: number): Promise<void> {
    const { snapshots, bus } = this.parts;
    this.add(id);
    await this.backlog.wait(choreOf(id), waitMs);
    if (snapshots.isStored(id)) return;
    // The node may have evicted its copy since.
    if (await bus.call(snapshotStoreCalls.fetch, { snapshotId: id })) return;
    throw new OffshootError('not_found', `snapshot ${id} was deleted before it was stored`);
  }

  private async upload(id: string): Promise<void> {
    const { snapshots } = this.parts;
    if (!snapshots.find(id)) return;
    try {
      await snapshots.use(id, (snapshot) => this.store(snapshot));
    } catch (error) {
      if (snapshots.find(id)) throw error;
    }
  }

  private async store(local: Snapshot): Promise<void> {
    const { exporter, snapshots, layers } = this.parts;
    const { snapshot, staged } = await exporter.export(local);
    await Promise.all(staged.map((blob) => this.send(blob)));
    const missing = await this.complete(local, snapshot);
    if (missing === null) return this.parts.drop(local.manifest.id);
    if (missing.length === 0) return snapshots.markStored(local.manifest.id);

    const own = layersOf(local.manifest).filter(({ id }) =>
      missing.includes(layers.copies.of(id)?.digest ?? ''),
    );
    if (own.length === 0) {
      throw new OffshootError('corrupt', `the object store has lost the layer ${missing[0]}`);
    }
    for (const { id } of own) await layers.copies.forget(id);
    throw new OffshootError('unavailable', 'some layers must be uploaded again');
  }

  /** The blobs that the store lacks, or null if nobody wants the snapshot any more. */
  private async complete(
    { manifest }: Snapshot,
    portable: PortableSnapshot,
  ): Promise<string[] | null> {
    const { bus } = this.parts;
    const complete = () => bus.call(snapshotStoreCalls.complete, portable);
    try {
      const { missing } = await complete().catch(async (error: unknown) => {
        if (!hasCode(error, 'wrong_state')) throw error;
        // The catalogue was out of reach at the capture, or has been rebuilt since.
        await bus.call(snapshotStoreCalls.commit, manifest);
        return complete();
      });
      return missing;
    } catch (error) {
      if (hasCode(error, 'not_found', 'already_exists')) return null;
      throw error;
    }
  }

  /** Does nothing unless the blob is staged. */
  send(blob: BlobRef): Promise<void> {
    const { bus, staging, url, log } = this.parts;
    return this.turns.run(blob.digest, async () => {
      if (!staging.has(blob.digest)) return;
      try {
        await bus.call(snapshotStoreCalls.upload, { blob, url });
        uploadedBytes.add(blob.sizeBytes);
      } catch (err) {
        if (!hasCode(err, 'corrupt', 'not_found') || (await staging.isIntact(blob))) throw err;
        // A snapshot that needs it hears that it is missing, and compresses its layer anew.
        log.error({ err, blob }, 'a staged layer is damaged');
      }
      await staging.remove(blob.digest);
    });
  }
}

const choreOf = (snapshotId: string) => `the upload of snapshot ${snapshotId}`;
