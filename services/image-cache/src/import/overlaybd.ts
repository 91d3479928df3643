import { createWriteStream } from 'node:fs';
import { mkdtemp, open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { OffshootError, type BlobRef, type Image } from '@offshoot/contracts';
import { peek, printable, readSpan, whileRoom, type Bytes, type Layer } from '@offshoot/oci';
import type { Blobs } from '../blobs';
import { patiently } from '../patience';
import type { Progress } from '../progress';
import type { Externals } from './externals';
import { checkStack, type Candidate } from './overlaybd-check';
import type { Source } from './sources';
import { unpack } from './unpack';

const PREFIX = 'containerd.io/snapshot/overlaybd/';
/** A bare layer's magic, or the name of the member that a tar wraps it in. */
const OVERLAYBD_START = /^(ZFile|LSMT|overlaybd\.(commit|pax))\0/;
const START_BYTES = 20;

const note = (layer: Layer, key: string) => layer.annotations?.[PREFIX + key];

/** The layers of an overlaybd image's disk, or nothing for an ordinary image. */
export function overlaybdLayers({
  layers,
  name,
}: Pick<Source, 'layers' | 'name'>): Layer[] | undefined {
  if (!layers.some((layer) => note(layer, 'blob-digest'))) return undefined;
  const invalid = (why: string) => new OffshootError('invalid_image', `${name} ${why}`);
  // An acceleration layer holds a trace of reads, and nothing of the disk.
  const disk = layers.filter((layer) => note(layer, 'acceleration-layer') !== 'yes');
  if (
    disk.some(
      (layer) => note(layer, 'turbo-oci/target-digest') ?? note(layer, 'fastoci/target-digest'),
    )
  ) {
    throw invalid('is a TurboOCI image; pull the ordinary image that it was made from');
  }
  if (!disk.every((layer) => note(layer, 'blob-digest')))
    throw invalid('mixes overlaybd layers with ordinary ones');
  // Options for mount and mkfs may follow the type.
  const types = disk.map((layer) => note(layer, 'blob-fs-type')?.split(';')[0] || 'ext4');
  const other = types.find((type) => !/^ext[234]$/.test(type));
  if (other)
    throw invalid(
      `has an overlaybd disk of type ${printable(other, 30)}, and only ext4 is supported`,
    );
  return disk;
}

/** What was taken for an ordinary image is not one. skopeo drops annotations when it compresses. */
export class UnmarkedOverlaybd extends OffshootError {}

/** Passes on an ordinary layer. Converted as a tar, an overlaybd one would give one useless file. */
export async function* ordinary(
  plain: Bytes,
  index: number,
  name: string,
): AsyncGenerator<Uint8Array> {
  const { head, all } = await peek(plain, START_BYTES);
  if (!OVERLAYBD_START.test(head.toString('latin1', 0, START_BYTES))) return yield* all;
  await all.return?.();
  const Refusal = index === 0 ? UnmarkedOverlaybd : OffshootError;
  throw new Refusal(
    'invalid_image',
    `layer ${index + 1} of ${name} is an overlaybd layer among ordinary ones`,
  );
}

export interface OverlaybdParts {
  blobs: Pick<Blobs, 'put'>;
  externals: Externals;
  dir: string;
  blockdBinary: string;
}

/**
 * Checks an overlaybd image, and makes its layers readable. Those in a registry stay there. Those
 * from an upload, and those that a copying tool has compressed, go to the object store: at most
 * `maxCopiedBytes` in all.
 */
export async function adoptOverlaybd(
  { blobs, externals, dir: scratch, blockdBinary }: OverlaybdParts,
  {
    project,
    source,
    layers,
    maxCopiedBytes,
  }: { project: string; source: Source; layers: Layer[]; maxCopiedBytes: number },
  progress: Progress,
): Promise<Pick<Image, 'layers' | 'diskBytes'>> {
  const { name, remote } = source;
  const { signal } = progress;
  const log = (line: string) => progress.log(line);
  const dir = await mkdtemp(join(scratch, '/'));
  try {
    const candidates: (Candidate & { keep(): Promise<BlobRef> })[] = [];
    let roomBytes = maxCopiedBytes;
    for (const [index, layer] of layers.entries()) {
      const label = `layer ${index + 1}`;
      if (remote && layer.digest === layer.diffId) {
        candidates.push({
          digest: layer.digest,
          sizeBytes: layer.size,
          read: (offset, length, signal) =>
            remote.repository.read(layer, offset, length, { signal, log }),
          keep: () => externals.add(project, remote.place, layer),
        });
        continue;
      }
      const path = join(dir, `${index}`);
      const task = { id: `copy ${layer.digest}`, label: `copy ${label}`, totalBytes: layer.size };
      const stored = counted(source.read(layer, { signal, log }), (doneBytes) =>
        progress.task({ ...task, doneBytes, state: doneBytes === layer.size ? 'done' : 'running' }),
      );
      const file = createWriteStream(path, { flags: 'wx', mode: 0o600 });
      const plain = unpack(stored, layer, `${label} of ${name}`, roomBytes);
      await pipeline(whileRoom(dir, plain), file, { signal });
      roomBytes -= file.bytesWritten;
      candidates.push({
        digest: layer.diffId,
        sizeBytes: file.bytesWritten,
        read: (offset, length) => readFileRange(path, offset, length),
        keep: () => blobs.put(path),
      });
    }
    const diskBytes = await checkStack(candidates, { name, dir, blockdBinary, signal });
    const kept: BlobRef[] = [];
    for (const candidate of candidates) {
      kept.push(await patiently(signal, () => candidate.keep()));
      await progress.keep(kept);
    }
    return { layers: kept, diskBytes };
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

async function* counted(
  bytes: Bytes,
  report: (doneBytes: number) => void,
): AsyncGenerator<Uint8Array> {
  let doneBytes = 0;
  for await (const chunk of bytes) {
    report((doneBytes += chunk.length));
    yield chunk;
  }
}

async function* readFileRange(
  path: string,
  offset: number,
  length: number,
): AsyncGenerator<Buffer> {
  const file = await open(path);
  try {
    yield* readSpan(file, offset, offset + length);
  } finally {
    await file.close();
  }
}
