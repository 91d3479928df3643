import { execFileSync } from 'node:child_process';
import { rm } from 'node:fs/promises';
import { importLayer } from '@offshoot/block-client';
import type { Rig } from '@offshoot/testing';

/** Runs one of the ext4 programs, which a user's PATH may lack, and returns its output. */
export function e2fsprogs(program: string, ...args: string[]): string {
  const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
  return execFileSync(program, args, { env, encoding: 'utf8', stdio: 'pipe' });
}

/** A layer that holds a new ext4 filesystem. */
export async function makeDisk(rig: Rig, diskBytes: number, ...options: string[]) {
  const layer = rig.newLayer();
  const raw = `${layer}.raw`;
  e2fsprogs('mke2fs', '-q', '-t', 'ext4', ...options, raw, `${diskBytes / 1024}k`);
  await importLayer(rig.assets.blockd, raw, layer);
  await rm(raw);
  return { disk: [layer], diskBytes };
}
