import {
  blobKey,
  externalKey,
  hasCode,
  layersOf,
  OffshootError,
  type LayerRef,
  type PortableSnapshot,
} from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import pLimit from 'p-limit';
import { Catalogue, reviewedAs } from './catalogue';
import { decodeSnapshot, deletionKey, digestsOf, encodeSnapshot, snapshotKey } from './objects';
import type { Parts } from './parts';
import { retain } from './retain';
import { review } from './reviews';

const PARALLEL_CHECKS = 16;
/** So many of the largest fit one message. */
const STEPS_A_PAGE = 5;

const stored = counter('offshoot.store.manifests', 'Manifests written to the object store');

/** Makes a committed snapshot `stored`, unless the store lacks some blobs, which it returns. */
export async function complete(parts: Parts, snapshot: PortableSnapshot): Promise<string[]> {
  const { store } = parts;
  const catalogue = new Catalogue(parts.index);
  const { manifest } = snapshot;
  const { id, nodeId, origin } = manifest;
  const layers = layersOf(manifest);
  if (layers.some(({ digest }) => !digest)) {
    throw new OffshootError('invalid_request', `snapshot ${id} has a layer that is not a blob`);
  }
  const requireLive = (outcome: string) => {
    if (outcome === 'discarded') {
      throw new OffshootError('not_found', `snapshot ${id} has been discarded`);
    }
    if (outcome === 'unknown') {
      throw new OffshootError('wrong_state', `snapshot ${id} was never committed`);
    }
  };

  // From here on its entry is a root of these blobs, however long the rest takes.
  requireLive(await catalogue.enter('prepare', manifest));
  await retain(parts, digestsOf(manifest));
  if (origin.kind === 'named' && (await store.size(deletionKey(nodeId, id))) !== null) {
    await catalogue.discardFound(id, nodeId, { marked: true });
    requireLive('discarded');
  }
  const missing = await inSpan('check blobs', () => missingOf(parts, layers));
  if (missing.length > 0) return missing;

  const sandboxId = reviewedAs(manifest);
  const { sandbox = null, step } = sandboxId ? await review(parts, sandboxId, id) : {};
  requireLive(await catalogue.stateOf(id));
  await inSpan('write manifest', () =>
    store.put(snapshotKey(id), encodeSnapshot({ snapshot, sandbox, step })),
  );
  // If it was discarded meanwhile, this has the object erased.
  requireLive(await catalogue.enter('store', manifest, { sandbox, step }));
  stored.add();
  return [];
}

async function missingOf({ store }: Parts, layers: LayerRef[]): Promise<string[]> {
  const absent = await pLimit(PARALLEL_CHECKS).map(layers, async (layer) => {
    const { digest = '', fileBytes, own } = layer;
    const sizeBytes = await store.size(blobKey(digest));
    if (sizeBytes !== null || own) return sizeBytes === fileBytes ? [] : [digest];
    return (await store.size(externalKey(digest))) === null ? [digest] : [];
  });
  return [...new Set(absent.flat())];
}

/** In order of their snapshots' ids. One whose object is damaged is left out. */
export async function storedSteps({ index, store }: Parts, sandboxId: string, after = '') {
  const { storedSteps: all } = await new Catalogue(index).ofSandbox(sandboxId);
  const left = all.filter((id) => id > after).sort();
  const page = left.slice(0, STEPS_A_PAGE);
  const read = async (key: string) => {
    try {
      const body = await store.get(key);
      return (body && decodeSnapshot(key, body).step) ?? [];
    } catch (error) {
      if (hasCode(error, 'corrupt')) return [];
      throw error;
    }
  };
  const steps = (await Promise.all(page.map((id) => read(snapshotKey(id))))).flat();
  return { steps, next: left.length > page.length ? (page.at(-1) ?? null) : null };
}

/** Null until the snapshot is stored. */
export async function fetchSnapshot(parts: Parts, id: string): Promise<PortableSnapshot | null> {
  const catalogue = new Catalogue(parts.index);
  const isStored = async () => ['stored', 'unreadable'].includes(await catalogue.stateOf(id));
  if (!(await isStored())) return null;
  const key = snapshotKey(id);
  const body = await parts.store.get(key);
  if (body) return decodeSnapshot(key, body).snapshot;
  if (await isStored()) throw new OffshootError('corrupt', `the object ${key} has vanished`);
  return null;
}
