import { isBlockdAway } from '../failures';
import type { Host } from './host';

export const CORRUPT = 'a layer failed its checksum';

/** This only adds detail to another failure, so it has none of its own. */
export async function blockdFault(
  { blockd }: Host,
  exportIds: string[],
): Promise<string | undefined> {
  for (const answer of await Promise.allSettled(exportIds.map((id) => blockd.stats(id)))) {
    if (answer.status === 'rejected') {
      if (isBlockdAway(answer.reason)) return "the node's blockd ended";
    } else if (answer.value.exports.some(({ corruptReads }) => corruptReads)) return CORRUPT;
  }
  return undefined;
}
