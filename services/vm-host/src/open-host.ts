import { join } from 'node:path';
import { loadAssets, type Assets } from '@offshoot/assets';
import { BlobCache } from '@offshoot/blob-cache';
import { DEFAULT_SHAPE } from '@offshoot/contracts';
import { makeDirDurably } from '@offshoot/durable-fs';
import { UnusableError, type ServiceContext } from '@offshoot/service';
import { createDriver, probeMachine, select, type Selection, type VmmDriver } from '@offshoot/vmm';
import type { z } from 'zod';
import { adoptGuests, type Inheritance } from './adoption/adopt';
import { openDaemons, type Daemons } from './adoption/daemons';
import { TenantFiles } from './adoption/tenant-files';
import { hostMemory } from './capacity';
import { lockDir } from './dir-lock';
import { openUplink, wired } from './egress/uplink';
import { NodeLease } from './lease/node-lease';
import type { Host } from './machine/host';
import { poolSizes, type PoolSizes } from './pool/sizes';
import { VmPool } from './pool/vm-pool';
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
  driver: VmmDriver;
  daemons: Daemons;
  nodeLease: NodeLease;
  tenantFiles: TenantFiles;
  inheritance: Inheritance;
  poolSizes: PoolSizes;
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

/** Picks the VMM and front end, opens the node's storage, and adopts or clears what a crash left. */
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
  lockDir(nodeDir);

  const blobs = await openBlobs(context, nodeDir);
  const tenantFiles = new TenantFiles(runDir);
  const left = await tenantFiles.readAll();
  const daemons = await openDaemons(context, {
    binary: assets.blockd,
    runDir,
    frontEnd: selection.frontEnd,
    blobs: blobs.cache,
    hasGuests: left.length > 0,
  });
  const { blockd } = daemons;
  const timeoutScale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const uplink = await openUplink(context);
  const tap = uplink.network !== undefined;
  const driver = await createDriver(selection, { assets, runDir, blockd, timeoutScale, tap });

  const layers = new Layers(layersDir, blockd, log);
  const snapshots = new Snapshots(snapshotsDir, layers, log);
  const allKnown = await snapshots.load();
  const nodeLease = new NodeLease(daemons.warden, log, timeoutScale);

  const { OFFSHOOT_POOL_SIZE: fixed, OFFSHOOT_WARM_POOL_SIZE: warm } = settings;
  const sizes = poolSizes({ fixed, warm }, hostMemory().memoryTotalMib);
  const storage = { layers, blockd, log };
  const host = {
    ...storage,
    nodeId: settings.OFFSHOOT_NODE_ID,
    vmm: driver.identity,
    assets,
    uplink,
    pool: new VmPool(wired(driver, uplink), sizes.empty, DEFAULT_SHAPE, log, () =>
      nodeLease.holds(),
    ),
    memoryExports: new MemoryExports(storage),
    blobFaults: blobs.faults,
    timeoutScale,
    pledge: () => nodeLease.pledge(),
  };
  const heir = { host, driver, runDir, snapshots, tenantFiles, obstacle: daemons.obstacle };
  const inheritance = await adoptGuests(heir, left);
  if (allKnown) await layers.startCollecting();
  const publisher = new Publisher(layers, blobs, assets.blockd);
  return {
    host,
    assets,
    selection,
    snapshots,
    cache: blobs.cache,
    places: blobs.places,
    publisher,
    poolSizes: sizes,
    driver,
    daemons,
    nodeLease,
    tenantFiles,
    inheritance,
  };
}
