import type { BlobCache } from '@offshoot/blob-cache';
import { MIB, type NodeStatus } from '@offshoot/contracts';
import { gauge, total } from '@offshoot/telemetry';

/** Declares the node's metrics: what its heartbeat says, and what its cache has counted. */
export function measureNode(status: () => NodeStatus, cache: Pick<BlobCache, 'stats'>): void {
  gauge('offshoot.node.sandboxes', 'Sandboxes with a guest here', () => status().sandboxes);
  gauge('offshoot.node.max_sandboxes', 'The most that it runs', () => status().maxSandboxes);
  gauge('offshoot.node.load', 'Load average for each processor', () => status().load);
  gauge('offshoot.node.memory.available.bytes', "The machine's available memory", () => {
    return status().memoryAvailableMib * MIB;
  });
  gauge('offshoot.node.disk.available.bytes', "Free space in the node's folder", () => {
    const { diskAvailableMib } = status();
    return diskAvailableMib === null ? [] : diskAvailableMib * MIB;
  });
  gauge('offshoot.node.cache.bytes', "Bytes in the node's cache", () => cache.stats().bytes);
  total('offshoot.node.cache.chunks', "Chunks looked for in the node's cache", () => [
    [cache.stats().hits, { result: 'hit' }],
    [cache.stats().misses, { result: 'miss' }],
  ]);
  total('offshoot.node.fetched.bytes', 'Bytes of blobs fetched', () => cache.stats().fetchedBytes);
}
