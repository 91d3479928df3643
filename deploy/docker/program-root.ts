import { chmod, cp, mkdir, symlink } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { run } from '@offshoot/assets';

/** Fills a folder with a root file system: a static BusyBox, and programs with their libraries. */
export async function gatherPrograms(root: string, busybox: string, programs: string[]) {
  const copy = (from: string, to: string) => cp(from, join(root, to), { dereference: true });
  await copy(busybox, 'bin/busybox');
  const applets = (await run(busybox, ['--list'])).toString().trim().split('\n');
  for (const name of applets) {
    if (name !== 'busybox') await symlink('busybox', join(root, 'bin', name));
  }
  for (const program of programs) {
    await copy(program, join('usr/local/bin', basename(program)));
    // ldd fails on a static program, which needs nothing more.
    const needs = await run('ldd', [program]).then(String, () => '');
    for (const library of needs.match(/\/\S+(?= \(0x)/g) ?? []) await copy(library, library);
  }
  await mkdir(join(root, 'tmp'));
  await run('chmod', ['-R', 'a+rX', root]);
  await chmod(join(root, 'tmp'), 0o1777);
}
