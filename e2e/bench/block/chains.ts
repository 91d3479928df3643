import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import type { Blockd } from '@offshoot/block-client';
import { waitFor } from '@offshoot/testing';

export const DISK_BYTES = 512 * 2 ** 20;

/** Runs `work` on the chain's disk, under a new writable layer. With `keep`, that joins the chain. */
export type Chain = <T>(work: (path: string) => Promise<T>, keep?: boolean) => Promise<T>;

export function blockdChain(blockd: Blockd, dir: string): Chain {
  const layers: string[] = [];
  let tops = 0;
  const newTop = () => join(dir, `${tops++}.lsmt`);
  return async (work, keep = false) => {
    const top = newTop();
    const { id, path } = await blockd.openDisk({ layers, top, sizeBytes: DISK_BYTES });
    try {
      const result = await work(path);
      if (keep) {
        await blockd.seal(id, newTop());
        layers.push((await blockd.finish(top)).path);
        await blockd.sync([top]);
      }
      return result;
    } finally {
      await blockd.close(id);
    }
  };
}

/** QEMU's defaults: clusters of 64 KiB, and files in the host's page cache, as blockd's are. */
export function qcow2Chain(dir: string): Chain {
  let backing: string[] = [];
  let tops = 0;
  return async (work, keep = false) => {
    const [top, mountpoint] = [join(dir, `${tops++}.qcow2`), join(dir, 'export')];
    const creation = ['create', '-q', '-f', 'qcow2', ...backing, top, `${DISK_BYTES}`];
    await promisify(execFile)('qemu-img', creation);
    writeFileSync(mountpoint, '');
    const node = { driver: 'qcow2', 'node-name': 'disk', file: { driver: 'file', filename: top } };
    const served = { type: 'fuse', id: 'export', 'node-name': 'disk', mountpoint, writable: true };
    const daemon = spawn(
      'qemu-storage-daemon',
      ['--blockdev', JSON.stringify(node), '--export', JSON.stringify(served)],
      { stdio: 'inherit' },
    );
    const exited = once(daemon, 'exit');
    try {
      await waitFor(() => statSync(mountpoint).size === DISK_BYTES);
      return await work(mountpoint);
    } finally {
      daemon.kill();
      await exited;
      if (keep) backing = ['-b', top, '-F', 'qcow2'];
      else rmSync(top);
    }
  };
}
