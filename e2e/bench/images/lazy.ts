import { createWriteStream } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { pathToFileURL } from 'node:url';
import { BlobCache } from '@offshoot/blob-cache';
import { blobKey, type BlobRef, type LayerRef, type SharedBoot } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { onceStill } from '@offshoot/testing';
import { compare, median, timed, type Row } from '../measure';
import { Profile } from '../profile';
import { blobFile, cacheStats } from '../stored';
import { openObjectStore } from '../simulated-store';
import { TEMPLATE, type ImageBench, type Site } from './site';

const MOST_ROUNDS = 5;
const HERD = { starts: 20, nodes: 3 };
const STEPS = ['vm-host.start', 'expose layers', 'take VMM', 'restore guest', 'guest hello'];
const COMPILE = `cd /tmp && cat >sum.c <<'END' && gcc -O2 -o sum sum.c && ./sum
#include <stdio.h>
#include <stdlib.h>
int main(void) { printf("%d\\n", atoi("40") + 2); return 0; }
END`;

const mib = (bytes: number) => bytes / 2 ** 20;
const shown = (bytes: number) => `${mib(bytes).toFixed(1)} MiB`;
const bytesOf = (layers: LayerRef[]) => layers.reduce((sum, { fileBytes }) => sum + fileBytes, 0);

/** All that a node would need to run the template with no store. The pack is only a copy. */
const blobsOf = ({ manifest: { disk, memory } }: SharedBoot): BlobRef[] =>
  [...disk, ...memory].map(({ digest = '', fileBytes }) => ({ digest, sizeBytes: fileBytes }));

export async function lazyBytes({ site }: ImageBench): Promise<Row> {
  const { manifest, startup } = await site.prepared();
  await site.restartCold({ store: 'simulated' });
  const { stack } = site;
  const { url } = await stack.ready('vm-host-1');
  const printed = await stack.sh(await stack.create({ template: TEMPLATE }), COMPILE);
  if (printed !== '42') throw new Error(`the C program printed ${printed}`);
  // A prefetch may outlast the work that began it, and its bytes count too.
  const fetched = await onceStill(async () => (await cacheStats(stack.home, url)).fetchedBytes);
  const { fetches } = await cacheStats(stack.home, url);
  const [disk, memory] = [bytesOf(manifest.disk), bytesOf(manifest.memory)];
  const notes = [
    `stored: ${shown(disk)} of disk and ${shown(memory)} of memory; unpacked, the image has ${shown(site.image.unpackedBytes)}`,
    `fetched in ${fetches} requests, with a startup pack of ${shown(startup?.pack.blob.sizeBytes ?? 0)}; the store sent ${shown(site.far.sentBytes())}`,
  ];
  return { value: mib(fetched), baseline: mib(disk + memory), unit: 'MiB', notes };
}

/** Straight from the simulated store into plain files, all at once, and neither checked nor synced. */
async function timeDownload({ stack: { home } }: Site, blobs: BlobRef[]): Promise<number> {
  const store = openObjectStore(pathToFileURL(join(home, 'store')).href);
  const dir = await mkdtemp(join(home, 'download-'));
  const download = async ({ digest, sizeBytes }: BlobRef) => {
    const pieces = await store.read(blobKey(digest), 0, sizeBytes);
    if (!pieces) throw new Error(`the store lacks ${digest}`);
    await pipeline(pieces, createWriteStream(join(dir, digest), { highWaterMark: 2 ** 22 }));
  };
  const { ms } = await timed(() => Promise.all(blobs.map(download)));
  await rm(dir, { recursive: true });
  return ms;
}

async function fillNodeCache(site: Site, blobs: BlobRef[]): Promise<void> {
  const cache = await BlobCache.open({
    dir: join(site.nodeDir, 'cache'),
    maxBytes: Infinity,
    log: createLogger('bench', 'warn'),
    origin: () => {
      throw new Error('a cache that is being filled reads nothing');
    },
  });
  for (const blob of blobs) await cache.seed(blob, blobFile(site.stack.home, blob.digest));
  await cache.close();
}

export async function lazyStart({ site, traces, rounds }: ImageBench): Promise<Row> {
  const blobs = blobsOf(await site.prepared());
  const { stack } = site;
  const side = () => {
    const profile = new Profile(traces);
    const commandMs: number[] = [];
    const start = async () => {
      const { ms, result } = await timed(() =>
        stack.client.call('sandbox.create', { template: TEMPLATE }, profile.next()),
      );
      const began = performance.now();
      await stack.sh(result.id, 'true');
      commandMs.push(performance.now() - began);
      await profile.latest('vm-host.start');
      return ms;
    };
    const describe = () =>
      `${profile.describe(STEPS)}; then a first command, ${median(commandMs).toFixed(1)} ms`;
    return { start, describe };
  };
  const [lazy, whole] = [side(), side()];
  const downloadMs: number[] = [];

  const ours = () => site.restartCold({ store: 'simulated' }).then(lazy.start);
  const baseline = async () => {
    const ms = await timeDownload(site, blobs);
    downloadMs.push(ms);
    await site.restartCold({ store: 'simulated', meanwhile: () => fillNodeCache(site, blobs) });
    const startMs = await whole.start();
    const { fetches } = await cacheStats(stack.home, (await stack.ready('vm-host-1')).url);
    if (fetches > 0) throw new Error('a node that had the whole template fetched some of it');
    return ms + startMs;
  };
  const row = await compare(Math.min(rounds, MOST_ROUNDS), ours, baseline, { cold: true });
  const notes = [
    `value's ${lazy.describe()}`,
    `baseline's download ${median(downloadMs).toFixed(1)} ms, and its ${whole.describe()}`,
  ];
  return { ...row, notes: [...row.notes, ...notes] };
}

export async function herdBytes({ site }: ImageBench): Promise<Row> {
  await site.prepared();
  const { stack } = site;
  const start = async () => {
    const { id, nodeId } = await stack.client.call('sandbox.create', { template: TEMPLATE });
    await stack.sh(id, 'true');
    return nodeId;
  };
  const cold = async (starts: number) => {
    await site.restartCold({ store: 'simulated', nodes: HERD.nodes });
    const nodes = new Set(await Promise.all(Array.from({ length: starts }, start)));
    if (nodes.size < Math.min(starts, HERD.nodes)) throw new Error('a node took none of the herd');
    return onceStill(() => site.far.sentBytes());
  };
  const [one, herd] = [await cold(1), await cold(HERD.starts)];
  const fetched: string[] = [];
  for (const { name, url } of await stack.processes()) {
    if (!name.startsWith('vm-host') || !url) continue;
    fetched.push(shown((await cacheStats(stack.home, url)).fetchedBytes));
  }
  const notes = [`in the herd, the nodes fetched ${fetched.join(', ')} from image-cache`];
  return { value: mib(herd), baseline: mib(one), unit: 'MiB', notes };
}
