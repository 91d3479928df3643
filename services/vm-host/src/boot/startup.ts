import { CHUNK_BYTES } from '@offshoot/block-client';
import type { BlobRange, SharedBoot } from '@offshoot/contracts';
import type { Machine } from '../machine/machine';
import type { Publisher } from '../storage/publisher';
import { rehearse } from './warm-up';

/** A busy server in the snapshot can touch any amount, and a pack is fetched whole. */
const MAX_PACK_BYTES = 256 * 2 ** 20;

/** The chunks of `ranges` once each, in order of first mention, with neighbours joined. */
export function packOrder(ranges: BlobRange[], maxBytes = MAX_PACK_BYTES): BlobRange[] {
  const seen = new Set<string>();
  const packed: BlobRange[] = [];
  let total = 0;
  for (const { digest, sizeBytes, offset: start, length } of ranges) {
    for (let offset = start; offset < start + length; offset += CHUNK_BYTES) {
      if (seen.has(`${digest} ${offset}`)) continue;
      seen.add(`${digest} ${offset}`);
      const bytes = Math.min(CHUNK_BYTES, sizeBytes - offset);
      if ((total += bytes) > maxBytes) return packed;
      const last = packed.at(-1);
      if (last?.digest === digest && last.offset + last.length === offset) last.length += bytes;
      else packed.push({ digest, sizeBytes, offset, length: bytes });
    }
  }
  return packed;
}

async function touched({ host: { blockd }, exportIds }: Machine) {
  const [pages, blocks] = await Promise.all([
    blockd.servedRanges(exportIds.memory),
    blockd.servedRanges(exportIds.disk),
  ]);
  return { pages, blocks };
}

/**
 * Records what a newly restored guest reads up to the end of a first command, and stores it as a
 * pack in the order of need. No other guest may have used its memory export.
 */
export async function recordStartup(
  machine: Machine,
  publisher: Publisher,
): Promise<SharedBoot['startup']> {
  const atHello = await touched(machine);
  await rehearse(machine);
  const atEnd = await touched(machine);
  const { host, memory, disk } = machine;
  const needed: BlobRange[] = [];
  // With no ranges, blockd gives what it takes to open the layers.
  for (const { pages, blocks } of [{ pages: [], blocks: [] }, atHello, atEnd]) {
    needed.push(...(await host.blockd.locate({ layers: memory.paths, ranges: pages })));
    needed.push(...(await host.blockd.locate({ layers: disk.stack.paths, ranges: blocks })));
  }
  await machine.destroy();
  const ranges = packOrder(needed);
  return { pack: await publisher.pack(ranges), memory: atHello.pages };
}
