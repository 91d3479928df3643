import { execFile } from 'node:child_process';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { describeFile } from '@offshoot/blob-cache';
import { DEFAULT_DISK_MIB } from '@offshoot/contracts';
import { waitFor } from '@offshoot/testing';
import { hello } from '../floor/bare-vm';
import { Floor } from '../floor/floor';
import { compare, timed, type Row } from '../measure';
import { Profile } from '../profile';
import { sharedBoots } from '../stored';
import { TEMPLATE, type ImageBench } from './site';

const MOST_ROUNDS = 3;
const FIRST_STEPS = ['boot image', 'boot guest', 'guest stall', 'restore guest'];

const run = (program: string, ...args: string[]) =>
  promisify(execFile)(program, args, {
    env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin` },
  });

export async function importTime({ site, rounds }: ImageBench): Promise<Row> {
  const { layers, unpackedBytes } = site.image;
  // Both sides find the layers in the page cache, and no writes left over from the other.
  await Promise.all(layers.map(describeFile));
  const settle = () => run('sync', '--file-system', site.stack.home);

  const ours = async () => {
    if (await site.hasTemplate()) await site.renew();
    await settle();
    return (await timed(() => site.pull())).ms;
  };
  const baseline = async () => {
    const [root, disk] = [
      join(site.stack.home, 'unpacked'),
      join(site.stack.home, 'unpacked.ext4'),
    ];
    await mkdir(root);
    await settle();
    const { ms } = await timed(async () => {
      for (const layer of layers) await run('tar', '-xzf', layer, '-C', root, '--numeric-owner');
      await run('mkfs.ext4', '-q', '-d', root, disk, `${DEFAULT_DISK_MIB}M`);
    });
    await run('rm', '-rf', root, disk);
    return ms;
  };
  const row = await compare(Math.min(rounds, MOST_ROUNDS), ours, baseline, { cold: true });
  const size = `${layers.length} gzip layers, ${(unpackedBytes / 2 ** 20).toFixed(0)} MiB unpacked`;
  return { ...row, notes: [...row.notes, size] };
}

export async function firstStart({ site, vmm, traces, rounds }: ImageBench): Promise<Row> {
  const profile = new Profile(traces);
  let commandLine = '';

  const ours = async () => {
    // The store and its index both keep a boot snapshot, so each round has a new stack.
    await site.renew();
    await site.pull();
    await site.restartCold({ store: 'local' });
    const { stack } = site;
    if (sharedBoots(stack.home).length > 0) throw new Error('the image has booted already');
    const { ms, result } = await timed(() =>
      stack.client.call('sandbox.create', { template: TEMPLATE }, profile.next()),
    );
    commandLine = await stack.sh(result.id, 'cat /proc/cmdline');
    await stack.deleteAll();
    return ms;
  };
  const baseline = async () => {
    const { home } = site.stack;
    const floor = new Floor(home, site.nodeDir, vmm);
    const { shape, disk } = (await waitFor(() => sharedBoots(home)[0] ?? false)).manifest;
    // The top layer is what the boot wrote.
    const vm = await floor.toBoot(shape, disk.slice(0, site.image.layers.length), commandLine);
    try {
      return (await timed(() => vm.boot().then(() => hello(vm, true)))).ms;
    } finally {
      await vm.end();
    }
  };
  const row = await compare(Math.min(rounds, MOST_ROUNDS), ours, baseline, { cold: true });
  // A snapshot that a create waited for is not the one that `template.prepare` makes.
  await site.renew();
  return { ...row, notes: [...row.notes, profile.describe(FIRST_STEPS)] };
}
