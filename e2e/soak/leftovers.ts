import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { nodeResources, type Stack } from '@offshoot/testing';
import { networking } from '../bench/isolate';

const linksOf = () => readFileSync('/proc/self/net/dev', 'utf8').match(/^ *\w+:/gm)?.length ?? 0;

/** Counts all that a node holds for guests, and what the object store holds beside images and boots. */
export async function holdings(stack: Stack): Promise<Record<string, number>> {
  const node = nodeResources(
    join(stack.home, 'nodes/node-1'),
    (await stack.ready('vm-host-1')).pid,
  );
  const count = (dir: string) =>
    existsSync(dir)
      ? readdirSync(dir, { recursive: true, withFileTypes: true }).filter((it) => it.isFile())
          .length
      : 0;
  const lists = Object.entries(node) as [string, unknown[]][];
  return {
    ...Object.fromEntries(lists.map(([name, list]) => [name, list.length])),
    ...(networking.OFFSHOOT_NETWORK === 'on' && { links: linksOf() }),
    storedBlobs: count(join(stack.home, 'store/blobs')),
    storedSnapshots: count(join(stack.home, 'store/snapshots')),
  };
}
