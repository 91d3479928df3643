import { createHash } from 'node:crypto';
import type { Origin } from '@offshoot/blob-cache';
import {
  digest,
  externalKey,
  hasCode,
  ignoring,
  OffshootError,
  registryAuth,
  type BlobRef,
  type RegistryAuth,
} from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import { parseJson } from '@offshoot/oci';
import { KeyedQueue, Sealing } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import * as z from 'zod';
import { Registries, type RegistriesOptions, type RemoteBlob } from './registry';
import type { Place } from './sources';

const MAX_REPOSITORIES = 8;

/** Where a blob lies. A stored format. */
const externalRecord = z.object({
  version: z.literal(1),
  project: z.string(),
  registry: z.string(),
  /** As the registry knows it. */
  digest,
  size: z.int(),
  /** Each has shown that it holds the blob; the latest comes first. `auth` is sealed. */
  repositories: z.array(z.object({ name: z.string(), auth: z.string().nullable() })),
});
type ExternalRecord = z.infer<typeof externalRecord>;

/**
 * A range cannot be checked against a digest, so a registry's blob gets a name of its own for each
 * project and registry, and no other registry's bytes can come to be cached under it. The hash is
 * not SHA-256, or else a stored blob that held this very text would take the name.
 */
function nameOf(project: string, registry: string, blob: RemoteBlob): BlobRef {
  const text = JSON.stringify(['external blob', 1, project, registry, blob.digest, blob.size]);
  return {
    digest: `sha256:${createHash('sha3-256').update(text).digest('hex')}`,
    sizeBytes: blob.size,
  };
}

const contextOf = (record: ExternalRecord, repository: string) =>
  JSON.stringify([record.project, record.registry, repository]);

export interface ExternalsOptions extends RegistriesOptions {
  store: ObjectStore;
  clusterToken: string;
}

/** The layers of overlaybd images, which stay in their registries. */
export class Externals {
  private readonly store: ObjectStore;
  private readonly sealing: Sealing;
  private readonly registries: Registries;
  private readonly turns = new KeyedQueue();
  private readonly records = new LRUCache<string, ExternalRecord>({ max: 16_384, ttl: 60_000 });
  /** The place that worked last comes first, so that not every read tries an expired password. */
  private readonly places = new WeakMap<ExternalRecord, Place[]>();

  constructor({ store, clusterToken, ...options }: ExternalsOptions) {
    this.store = store;
    this.sealing = new Sealing(clusterToken, 'offshoot registry credentials v1');
    this.registries = new Registries(options);
  }

  /** How to read a blob, or null if no registry is known to hold it. */
  readonly find = async (blob: BlobRef): Promise<Origin | null> =>
    (await this.recordOf(blob))?.size === blob.sizeBytes ? this.read.bind(this) : null;

  /** Call it only after `place` has served the blob. Returns the name under which to read it. */
  async add(project: string, place: Place, remote: RemoteBlob): Promise<BlobRef> {
    const { registry, repository, auth } = place;
    const blob = nameOf(project, registry, remote);
    const key = externalKey(blob.digest);
    await this.turns.run(key, async () => {
      // A pull mends a damaged record.
      const old = await this.load(key).catch(ignoring('corrupt'));
      const others = old?.repositories.filter(({ name }) => name !== repository) ?? [];
      const record: ExternalRecord = {
        version: 1,
        project,
        registry,
        digest: remote.digest,
        size: remote.size,
        repositories: [],
      };
      const sealed = auth
        ? this.sealing.seal(JSON.stringify(auth), contextOf(record, repository))
        : null;
      record.repositories = [{ name: repository, auth: sealed }, ...others].slice(
        0,
        MAX_REPOSITORIES,
      );
      await this.store.put(key, Buffer.from(JSON.stringify(record)));
      this.records.set(key, record);
    });
    return blob;
  }

  private async load(key: string): Promise<ExternalRecord | undefined> {
    const bytes = await this.store.get(key);
    return bytes ? parseJson(bytes, externalRecord, `the record ${key}`, 'corrupt') : undefined;
  }

  private async recordOf(blob: BlobRef): Promise<ExternalRecord | undefined> {
    const key = externalKey(blob.digest);
    // In turn, so that an old record cannot be cached after a new one is.
    return (
      this.records.get(key) ??
      this.turns.run(key, async () => {
        const record = this.records.get(key) ?? (await this.load(key));
        this.records.set(key, record);
        return record;
      })
    );
  }

  /** Each repository with its saved credentials, and then with this service's own. */
  private *placesOf(record: ExternalRecord): Generator<Place> {
    for (const { name: repository, auth: sealed } of record.repositories) {
      const text = sealed && this.sealing.open(sealed, contextOf(record, repository));
      const auths: (RegistryAuth | undefined)[] = text
        ? [registryAuth.parse(JSON.parse(text)), undefined]
        : [undefined];
      for (const auth of auths) yield { registry: record.registry, repository, auth };
    }
  }

  private async *read(
    blob: BlobRef,
    offset: number,
    length: number,
    signal: AbortSignal,
  ): AsyncGenerator<Uint8Array> {
    const record = await this.recordOf(blob);
    if (!record) throw new OffshootError('not_found', `there is no blob ${blob.digest}`);
    let done = 0;
    let refusal: OffshootError | undefined;
    const places = this.places.get(record) ?? [...this.placesOf(record)];
    for (const place of places) {
      const repository = this.registries.repository(place, place.auth, record.project);
      try {
        for await (const piece of repository.read(record, offset + done, length - done, {
          signal,
        })) {
          done += piece.length;
          yield piece;
        }
        this.places.set(record, [place, ...places.filter((other) => other !== place)]);
        return;
      } catch (error) {
        if (!hasCode(error, 'not_found', 'permission_denied')) throw error;
        refusal ??= error;
      }
    }
    // Another replica may have stored a newer login.
    this.records.delete(externalKey(blob.digest));
    throw new OffshootError(
      refusal?.code ?? 'not_found',
      `an overlaybd image can no longer be read, and must be pulled again: ${refusal?.message}`,
    );
  }
}
