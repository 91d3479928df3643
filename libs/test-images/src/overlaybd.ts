import { execFileSync } from 'node:child_process';
import { mkdir, mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { blockdBinary } from '@offshoot/assets';
import { Blockd, compressLayer, importLayer } from '@offshoot/block-client';
import { overlaybdLayer, type Layer } from './image';
import { tarOf, type Entry } from './tar';

export const OVERLAYBD_DISK_MIB = 256;

/**
 * The two layers of an overlaybd image. The lower is a bare lz4 ZFile of an ext4 disk that holds
 * `files`. The upper is a zstd one inside a tar, and adds `/upper` with this text.
 */
export async function makeOverlaybdLayers(
  files: Entry[],
  upperText: string,
): Promise<[Layer, Layer]> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-overlaybd-'));
  const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
  const run = (program: string, args: string[], input?: Buffer) =>
    execFileSync(program, args, { cwd: dir, env, input, stdio: 'pipe' });
  const binary = blockdBinary();
  const [raw, lower, upper] = [join(dir, 'disk'), join(dir, 'lower'), join(dir, 'upper')];
  const blockd = await Blockd.start({ binary, runDir: dir, frontEnd: 'none' });
  try {
    await mkdir(join(dir, 'root'));
    run('tar', ['-x', '-C', 'root'], tarOf(files));
    run('mke2fs', [
      '-t',
      'ext4',
      '-b',
      '4096',
      '-O',
      '^has_journal',
      '-d',
      'root',
      raw,
      `${OVERLAYBD_DISK_MIB}M`,
    ]);
    await importLayer(binary, raw, lower);
    await writeFile(join(dir, 'text'), upperText);
    run('debugfs', ['-w', '-R', 'write text upper', raw]);
    await blockd.captureFile({
      path: raw,
      sizeBytes: OVERLAYBD_DISK_MIB * 2 ** 20,
      base: [lower],
      out: upper,
    });
    await compressLayer(binary, lower, `${lower}.z`, { algorithm: 'lz4', blockBytes: 4096 });
    await compressLayer(binary, upper, `${upper}.z`, { algorithm: 'zstd' });
    const wrapped = tarOf([{ path: 'overlaybd.commit', data: await readFile(`${upper}.z`) }]);
    return [overlaybdLayer(await readFile(`${lower}.z`)), overlaybdLayer(wrapped)];
  } finally {
    await blockd.stop();
    await rm(dir, { recursive: true, force: true });
  }
}
