import type { Assets } from '@offshoot/assets';
import type { SnapshotManifest } from '@offshoot/contracts';
import type { VmPool } from '../pool/vm-pool';
import type { BlobFaults } from '../storage/blob-faults';
import type { Storage } from '../storage/layer-stack';
import type { MemoryExports } from '../storage/memory-exports';
import type { Uplink } from './confinement';

/** What every guest on this node is made from. */
export interface Host extends Storage, Pick<SnapshotManifest, 'nodeId' | 'vmm'> {
  assets: Pick<Assets, 'kernel' | 'initramfs'>;
  uplink: Uplink;
  pool: VmPool;
  memoryExports: MemoryExports;
  blobFaults: BlobFaults;
  timeoutScale: number;
  /** Throws unless the node holds its lease. What it returns throws if that has lapsed since. */
  pledge(): () => void;
}
