import { basename, join } from 'node:path';
import type { BlockExport } from '@offshoot/block-client';
import { BLOCKS_DIR } from './confinement';
import type { Qmp } from './qmp';

export const inJail = (served: BlockExport) => join(BLOCKS_DIR, basename(served.path));
export const deviceOf = (drive: string) => `/machine/peripheral/${drive}-device`;

export const addDisk = (qmp: Qmp, name: string, served: BlockExport) =>
  qmp.execute('blockdev-add', {
    driver: 'file',
    'node-name': name,
    filename: inJail(served),
    locking: 'off',
    discard: 'unmap',
  });

/** Both commands are sent before this returns. */
export function swapIn(qmp: Qmp, drive: number, served: BlockExport): Promise<unknown> {
  const name = `inserted${drive}`;
  return Promise.all([
    addDisk(qmp, name, served),
    qmp.execute('qom-set', { path: deviceOf(`spare${drive}`), property: 'drive', value: name }),
  ]);
}
