import { join } from 'node:path';
import { loadAssets, type Assets } from '@offshoot/assets';
import { BlobCache } from '@offshoot/blob-cache';
import { Blockd } from '@offshoot/block-client';
import { DEFAULT_SHAPE } from '@offshoot/contracts';
import { makeDirDurably } from '@offshoot/durable-fs';
import { UnusableError, type ServiceContext } from '@offshoot/service';
import { createDriver, probeMachine, reclaimVms, select, type Selection } from '@offshoot/vmm';
import type { z } from 'zod';
import { lockDir } from './dir-lock';
import type { Host } from './machine/machine';
import { VmPool } from './machine/vm-pool';
import type { settings } from './settings';
import { openBlobPlaces, type BlobPlaces } from './sharing';
import { BlobFaults } from './storage/blob-faults';
import { Layers } from './storage/layers';
import { MemoryExports } from './storage/memory-exports';
import { Publisher } from './storage/publisher';
import { Snapshots } from './storage/snapshots';

export type Context = ServiceContext<z.output<typeof settings>>;

export interface OpenHost {
  host: Host;
  assets: Assets;
  selection: Selection;
  snapshots: Snapshots;
  cache: BlobCache;
  places: BlobPlaces;
  publisher: Publisher;
}

async function choose({ settings }: Context): Promise<{ assets: Assets; selection: Selection }> {
  try {
    const assets = loadAssets();
    const wanted = { vmm: settings.OFFSHOOT_VMM, frontEnd: settings.OFFSHOOT_FRONT_END };
    return { assets, selection: select(await probeMachine(assets), wanted) };
  } catch (cause) {
    throw new UnusableError((cause as Error).message, { cause });
  }
}

async function openBlobs(context: Context, nodeDir: string) {
  const { settings, log } = context;
  const places = await openBlobPlaces(context, nodeDir);
  const maxBytes = settings.OFFSHOOT_NODE_CACHE_MIB * 2 ** 20;
  const faults = new BlobFaults();
  const origin = faults.watching(places.loans.origin);
  const cache = await BlobCache.open({ dir: join(nodeDir, 'cache'), maxBytes, origin, log });
  return { places, client: places.client, faults, cache };
}

/** Picks the VMM and front end, clears what a crash left, and opens the node's storage. */
export async function openHost(context: Context, nodeDir: string): Promise<OpenHost> {
  const { settings, log } = context;
  const { assets, selection } = await choose(context);
  log.info(
    selection,
    `using ${selection.vmm} on ${selection.accelerator} with ${selection.frontEnd}`,
  );

  const runDir = join(nodeDir, 'run');
  const layersDir = join(nodeDir, 'layers');
  const snapshotsDir = join(nodeDir, 'snapshots');
  for (const dir of [runDir, layersDir, snapshotsDir]) await makeDirDurably(dir);
  await lockDir(nodeDir);

  // Orphans go first: a VMM that still has a device open would hold up blockd's own clearing.
  const orphans = await reclaimVms(runDir);
  if (orphans > 0) log.warn({ orphans }, 'ended the VMMs that an earlier process left');
  const blobs = await openBlobs(context, nodeDir);
  const blockd = await Blockd.start({
    binary: assets.blockd,
    runDir,
    frontEnd: selection.frontEnd,
    blobs: blobs.cache,
    onLog: (line) => log.warn({ from: 'blockd' }, line),
  });
  // An exit waits for file reads in progress, and one of a blob would wait for this very process.
  process.once('exit', () => void blockd.stop());
  const timeoutScale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const driver = await createDriver(selection, { assets, runDir, blockd, timeoutScale });

  const layers = new Layers(layersDir, blockd, log);
  const snapshots = new Snapshots(snapshotsDir, layers, log);
  if (await snapshots.load()) await layers.startCollecting();

  const storage = { layers, blockd, log };
  const host = {
    ...storage,
    nodeId: settings.OFFSHOOT_NODE_ID,
    vmm: driver.identity,
    pool: new VmPool(driver, settings.OFFSHOOT_POOL_SIZE, DEFAULT_SHAPE, log),
    memoryExports: new MemoryExports(storage),
    blobFaults: blobs.faults,
    timeoutScale,
  };
  const publisher = new Publisher(layers, blobs, assets.blockd);
  return {
    host,
    assets,
    selection,
    snapshots,
    cache: blobs.cache,
    places: blobs.places,
    publisher,
  };
}
