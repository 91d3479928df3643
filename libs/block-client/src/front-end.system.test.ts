import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import * as fs from 'node:fs/promises';
import { join } from 'node:path';
import { blockdBinary } from '@offshoot/assets';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { flattenLayers, layerFiles, probeFrontEnds, sidecarPath, type FrontEnd } from './index';
import { blobContract } from './test-blob-contract';
import { ownerContract } from './test-owner-contract';
import { digest, MIB, noise, PAGE, readAt, Rig, run, ublkDevices } from './test-rig';

const binary = blockdBinary();
const probes = await probeFrontEnds(binary);
const required = process.env.OFFSHOOT_TEST_FRONT_END as FrontEnd | undefined;
if (required && !probes[required]?.usable) {
  throw new Error(`${required} is not usable: ${probes[required]?.reason ?? 'no such front end'}`);
}

/** A `test` that is skipped, with its reason printed, unless `met`. */
function needing(met: boolean, what: string) {
  if (!met) console.warn(`skipping the blockd tests that need ${what}`);
  return test.skipIf(!met);
}
const rootTest = needing(process.getuid!() === 0, 'root');
const mappingTest = needing(spawnSync('python3', ['-V']).status === 0, 'python3 to map a file');

/** Whether the kernel offers userfaultfd's asynchronous write protection. */
const MARK_PROBE = `import ctypes, fcntl, struct
fcntl.ioctl(ctypes.CDLL(None).syscall(323, 1), 0xc018aa3f, struct.pack("3Q", 0xaa, 1 << 15, 0))`;
const canMark = spawnSync('python3', ['-c', MARK_PROBE]).status === 0;
if (!canMark) console.warn('this kernel cannot mark pages, so captures are tested without marks');

const eventually = (check: () => Promise<unknown>) => vi.waitFor(check, { timeout: 120_000 });
const code = (name: string) => expect.objectContaining({ code: name });
const mounts = () => fs.readFile('/proc/self/mounts', 'utf8');
const image = noise('image', MIB);
const sizeBytes = image.length;

const frontEnds = (required ? [required] : (['fuse', 'ublk'] as const)).filter((name) => {
  if (!probes[name].usable) console.warn(`skipping the ${name} front end: ${probes[name].reason}`);
  return probes[name].usable;
});

test('some front end is usable', () => expect(frontEnds).not.toEqual([]));

describe.each(frontEnds)('%s', (frontEnd) => {
  const fuseTest = frontEnd === 'fuse' ? test : () => {};
  let rig: Rig;
  const stats = async (id: string) => (await rig.blockd.stats(id)).exports[0];

  beforeEach(async () => void (rig = await Rig.start(binary, frontEnd)));
  afterEach(() => rig.dispose());

  blobContract(() => rig);
  ownerContract(() => rig, frontEnd);

  test('reads, writes and flushes at any alignment, and alters no lower layer', async () => {
    const base = await rig.layer(image);
    const disk = await rig.disk([base], Buffer.concat([image, Buffer.alloc(MIB)]));
    await disk.write(512, noise(1, 512));
    await disk.write(3 * PAGE - 512, noise(2, PAGE + 1024));
    await disk.write(MIB / 2, noise(3, MIB + 7));
    await disk.file.sync();
    expect(await disk.served()).toBe(digest(disk.model));
    expect(await stats(disk.disk.id)).toMatchObject({ kind: 'disk', errors: 0 });
    expect((await stats(disk.disk.id)).flushes).toBeGreaterThan(0);
    expect(await (await rig.disk([base], image)).served()).toBe(digest(image));
    await expect(disk.file.write(image, 0, PAGE, 2 * MIB)).rejects.toThrow();
  });

  test('a vacant export fails every read, and once filled is like any other', async () => {
    const { blockd } = rig;
    const layers = [await rig.layer(image)];
    for (const kind of ['disk', 'memory'] as const) {
      const { id, path } = await blockd.openVacant(kind, sizeBytes);
      const open = (change = {}) =>
        kind === 'disk'
          ? blockd.openDisk({ layers, sizeBytes, top: rig.path(), into: id, ...change })
          : blockd.openMemory({ layers, sizeBytes, into: id, ...change });
      await expect(readAt(path, 0, PAGE)).rejects.toThrow();
      await expect(open({ sizeBytes: 2 * sizeBytes })).rejects.toEqual(code('invalid'));
      expect(await open()).toEqual({ id, path, sizeBytes });
      expect(digest(await readAt(path, 0, sizeBytes))).toBe(digest(image));
      expect((await stats(id)).errors).toBe(0);
      await expect(open()).rejects.toThrow(/not vacant/);
    }
  });

  test('reads ahead the ranges of memory that it is asked to, and no more', async () => {
    const { id } = await rig.blockd.openMemory({ layers: [await rig.layer(image)], sizeBytes });
    const ranges: [number, number][] = [
      [64 * PAGE, 80 * PAGE],
      [200 * PAGE, PAGE],
    ];
    await rig.blockd.prefetch(id, [...ranges, [sizeBytes, PAGE]]);
    // A filesystem may have read the file's first pages with its own metadata.
    const past = async () => (await rig.blockd.servedRanges(id)).filter(([start]) => start > 0);
    await eventually(async () => expect(await past()).toEqual(ranges));
  });

  test('a fault in memory reads 32 KiB around its page', async () => {
    const { id, path } = await rig.blockd.openMemory({
      layers: [await rig.layer(image)],
      sizeBytes,
    });
    await (await rig.mapper(path)).ask(`ram[${200 * PAGE}]`);
    const past = async () => (await rig.blockd.servedRanges(id)).filter(([start]) => start > 0);
    await eventually(async () => expect(await past()).toEqual([[196 * PAGE, 8 * PAGE]]));
  });

  mappingTest('passes over marked pages only if it is told to trust them', async () => {
    const layers = [await rig.layer(image)];
    const { path: mappedPath } = await rig.blockd.openMemory({ layers, sizeBytes });
    const { pid, ask } = await rig.mapper(mappedPath);
    // Against a base that lacks the earlier captures, a layer shows which pages were read.
    const pagesRead = async (trust: boolean) => {
      const [marks, out] = [{ trust, setFromBytes: 2 * PAGE }, rig.path()];
      const source = { pid, mappedPath, marks, sizeBytes, base: layers, out };
      return (await rig.blockd.captureProcess(source)).mappedBytes / PAGE;
    };
    await ask('put(1, 1)');
    expect([await pagesRead(true), await pagesRead(true)]).toEqual([1, 1]);
    await ask('put(2, 2), put(3, 3)');
    expect(await pagesRead(true)).toBe(3);
    await ask('put(2, 4), put(9, 9), ram[3 * 4096]');
    const later = [await pagesRead(true), await pagesRead(true), await pagesRead(false)];
    expect(later).toEqual(canMark ? [2, 0, 4] : [4, 4, 4]);
  });

  test('discards and write-zeroes hide lower data and store none', async () => {
    const disk = await rig.disk([await rig.layer(image)], image);
    const discard = frontEnd === 'ublk' ? ['blkdiscard', '-f'] : ['fallocate', '--punch-hole'];
    for (const [page, [command, flag]] of [discard, ['fallocate', '--zero-range']].entries()) {
      await run(command, [flag, '-o', `${page * 16 * PAGE}`, '-l', `${8 * PAGE}`, disk.disk.path]);
      disk.model.fill(0, page * 16 * PAGE, (page * 16 + 8) * PAGE);
    }
    expect(await disk.served()).toBe(digest(disk.model));
    const layer = await rig.blockd.finish(await rig.snapshot(disk));
    expect(layer).toMatchObject({ dataBytes: 0, mappedBytes: 16 * PAGE });
  });

  test('a seal holds unflushed writes and no later ones; close deletes only tops', async () => {
    const [base, first, second, third] = [
      await rig.layer(image),
      rig.path(),
      rig.path(),
      rig.path(),
    ];
    const disk = await rig.disk([base], image, first);
    const { id } = disk.disk;
    expect(await rig.blockd.seal(id, second)).toEqual({ sealed: null });
    await disk.write(PAGE, noise(1, 2 * PAGE));
    const atSeal = Buffer.from(disk.model);
    expect(await rig.blockd.seal(id, second)).toEqual({ sealed: first });
    await disk.write(2 * PAGE, noise(2, 2 * PAGE));
    expect(await disk.served()).toBe(digest(disk.model));
    await rig.blockd.flush(id);

    const layer = await rig.blockd.finish(first);
    expect(layer.dataBytes).toBe(2 * PAGE);
    expect(await rig.blockd.finish(first)).toEqual(layer);
    await rig.blockd.sync([first]);
    expect(await (await rig.disk([base, first], atSeal)).served()).toBe(digest(atSeal));

    await rig.blockd.seal(id, third);
    await disk.write(0, noise(3, PAGE));
    await rig.blockd.flush(id);
    await rig.blockd.close(id);
    await rig.blockd.close(id);
    const left = [first, second, third].flatMap(layerFiles).filter(existsSync);
    expect(left).toEqual([first, sidecarPath(first)]);
    await eventually(async () => expect(existsSync(disk.disk.path)).toBe(false));
  });

  test('a deep stack compacts, and a live disk moves onto the compaction', async () => {
    const layers = [await rig.layer(image)];
    const disk = await rig.disk(layers, image);
    for (let step = 0; step < 40; step++) {
      await disk.write(((step * 37) % 200) * PAGE, noise(step, 5 * PAGE));
      layers.push(await rig.snapshot(disk));
    }
    const sealed = Buffer.from(disk.model);
    expect(await (await rig.disk(layers, sealed)).served()).toBe(digest(sealed));
    await disk.write(0, noise('live', PAGE));

    const replace = layers.slice(1, 35);
    const merged = await rig.blockd.compact({ layers: replace, out: rig.path(), bottom: false });
    const gapped = { replace: [layers[1], layers[3]], with: merged.path };
    await expect(rig.blockd.rebase(disk.disk.id, gapped)).rejects.toEqual(code('invalid'));
    await rig.blockd.rebase(disk.disk.id, { replace, with: merged.path });
    await Promise.all(replace.flatMap(layerFiles).map((path) => fs.rm(path, { force: true })));
    expect(await disk.served()).toBe(digest(disk.model));

    const flat = rig.path();
    await flattenLayers(binary, [layers[0], merged.path, ...layers.slice(35)], flat);
    expect(digest(await fs.readFile(flat))).toBe(digest(sealed));
  });

  test('readers of a memory export share one cache and cannot change it', async () => {
    const memory = await rig.blockd.openMemory({ layers: [await rig.layer(image)], sizeBytes });
    expect((await fs.stat(memory.path)).isFile()).toBe(true);
    // A mapping or a descriptor is what keeps a clone's file alive.
    const held = await fs.open(memory.path);
    rig.defer(() => held.close());
    expect(digest(await fs.readFile(memory.path))).toBe(digest(image));
    const first = await stats(memory.id);
    expect(first).toMatchObject({ kind: 'memory', readBytes: sizeBytes, rereadBytes: 0 });
    expect((await run('sha256sum', [memory.path])).stdout).toContain(digest(image));
    expect(await stats(memory.id)).toEqual(first);
    expect(await rig.blockd.servedRanges(memory.id)).toEqual([[0, sizeBytes]]);

    await expect(fs.writeFile(memory.path, 'x', { flag: 'r+' })).rejects.toThrow();
    await expect(fs.truncate(memory.path, PAGE)).rejects.toThrow();
    await eventually(async () =>
      expect(digest(await fs.readFile(memory.path))).toBe(digest(image)),
    );
    const empty = await rig.blockd.openMemory({ layers: [], sizeBytes });
    expect(digest(await fs.readFile(empty.path))).toBe(digest(Buffer.alloc(sizeBytes)));
  });

  fuseTest("names cannot be listed, and a balloon's punch changes nothing", async () => {
    const memory = await rig.blockd.openMemory({ layers: [await rig.layer(image)], sizeBytes });
    await expect(fs.readdir(rig.blockd.mountDir)).rejects.toEqual(code('EACCES'));
    await fs.readFile(memory.path);
    const punch = (bytes: number) => run('fallocate', ['-p', '-l', `${bytes}`, memory.path]);
    await punch(2 * PAGE);
    await expect(punch(3 * PAGE + 100)).rejects.toThrow();
    expect(digest(await fs.readFile(memory.path))).toBe(digest(image));
    expect((await stats(memory.id)).rereadBytes).toBe(2 * PAGE);
  });

  mappingTest('a capture holds what changed since the last one that was kept', async (context) => {
    const yama = await fs.readFile('/proc/sys/kernel/yama/ptrace_scope', 'utf8').catch(() => '0');
    context.skip(process.getuid!() !== 0 && Number(yama) > 0, 'Yama hides the mapper from blockd');
    const base = [await rig.layer(image)];
    const memory = await rig.blockd.openMemory({ layers: base, sizeBytes });
    const vmm = await rig.mapper(memory.path);
    const source = { pid: vmm.pid, mappedPath: memory.path, sizeBytes, base };
    const capture = (out = rig.path()) => rig.blockd.captureProcess({ ...source, out });

    await vmm.ask('put(1, 7), put(2, 0), put(200, 8), ram[50 * 4096]');
    const first = await capture();
    expect(first).toMatchObject({ dataBytes: 2 * PAGE, mappedBytes: 3 * PAGE });
    base.push(first.path);
    await vmm.ask('put(3, 9)');
    await expect(capture(join(rig.dir, 'missing/a.lsmt'))).rejects.toEqual(code('not_found'));
    await capture(); // Taken but never committed.
    await vmm.ask('put(1, 5)');
    const second = await capture();
    expect(second).toMatchObject({ dataBytes: 2 * PAGE, mappedBytes: 2 * PAGE });

    const restored = await rig.blockd.openMemory({ layers: [...base, second.path], sizeBytes });
    const expected = await vmm.ask('__import__("hashlib").sha256(ram).hexdigest()');
    expect(digest(await fs.readFile(restored.path))).toBe(expected);
    expect(digest(await fs.readFile(memory.path))).toBe(digest(image));
  });

  rootTest('attach shows exports to a jailed user, and leaves the host as it was', async () => {
    const memory = await rig.blockd.openMemory({ layers: [await rig.layer(image)], sizeBytes });
    const disk = await rig.disk([], Buffer.alloc(MIB));
    const before = await mounts();
    for (const uid of [61001, 61002]) {
      const { folder, pid, ask, end } = await rig.jail(uid);
      const attach = (id: string, name: string) =>
        rig.blockd.attach({ id, pid, uid, path: join(folder, name) });
      await Promise.all([attach(memory.id, 'memory'), attach(disk.disk.id, 'disk')]);
      await expect(attach(memory.id, 'disk')).rejects.toEqual(code('invalid'));
      expect(await ask('ls -A')).toBe('disk memory');
      expect(await ask('test -f memory && sha256sum memory')).toContain(digest(image));
      expect(await ask('true 3<>memory')).toMatch(/Read-only|denied/);
      expect(await ask(`printf ${uid} | dd of=disk conv=notrunc,fsync status=none`)).toBe('');
      expect(String(await readAt(disk.disk.path, 0, 5))).toBe(`${uid}`);
      expect(await fs.readdir(folder)).toEqual([]);
      await end();
    }
    expect(await stats(memory.id)).toMatchObject({ readBytes: sizeBytes, rereadBytes: 0 });
    const unjailed = { id: memory.id, pid: process.pid, uid: 0, path: rig.path() };
    await expect(rig.blockd.attach(unjailed)).rejects.toEqual(code('invalid'));
    const ours = (table: string) => table.split('\n').filter((line) => line.includes(rig.dir));
    expect(ours(await mounts())).toEqual(ours(before));
  });

  test('a bad layer fails only its readers', async () => {
    const [good, bad] = [await rig.layer(image), await rig.layer(image)];
    const file = await fs.open(bad, 'r+');
    await file.write('damage', PAGE + MIB / 2);
    await file.close();
    const disk = await rig.disk([bad], image);
    const memory = await rig.blockd.openMemory({ layers: [bad], sizeBytes });
    for (const { id, path } of [disk.disk, memory]) {
      await expect(readAt(path, MIB / 2, PAGE)).rejects.toEqual(code('EIO'));
      expect(digest(await readAt(path, 0, PAGE))).toBe(digest(image.subarray(0, PAGE)));
      expect((await stats(id)).corruptReads).toBeGreaterThan(0);
    }
    const out = rig.path();
    const compaction = rig.blockd.compact({ layers: [bad], out, bottom: true });
    await expect(compaction).rejects.toEqual(code('corrupt'));
    expect(layerFiles(out).filter(existsSync)).toEqual([]);
    expect(await (await rig.disk([good], image)).served()).toBe(digest(image));
    await fs.rm(sidecarPath(good));
    await expect(rig.disk([good], image)).rejects.toEqual(code('corrupt'));
  });

  rootTest('a full filesystem loses nothing, and each step can be retried', async () => {
    const small = await rig.smallFolder(MIB);
    const [top, next, out] = [rig.path(small), rig.path(small), rig.path(small)];
    const disk = await rig.disk([], Buffer.alloc(MIB), top);
    await disk.write(0, noise(1, 16 * PAGE));
    await disk.file.sync();
    const ballast = join(small, 'ballast');
    await expect(fs.writeFile(ballast, image)).rejects.toEqual(code('ENOSPC'));

    const direct = [`of=${disk.disk.path}`, 'oflag=direct', 'conv=notrunc', 'bs=4096', 'count=1'];
    await expect(run('dd', ['if=/dev/urandom', 'seek=99', ...direct])).rejects.toThrow(/No space/);
    await disk.write(PAGE, noise(2, PAGE));
    expect(await rig.blockd.seal(disk.disk.id, next)).toEqual({ sealed: top });
    expect((await stats(disk.disk.id)).failedWrites).toBeGreaterThan(0);
    await expect(rig.blockd.finish(top)).rejects.toEqual(code('no_space'));
    expect(await disk.served()).toBe(digest(disk.model));
    const diff = rig.path();
    await fs.writeFile(diff, noise(3, PAGE));
    const capture = () => rig.blockd.captureFile({ path: diff, sizeBytes: PAGE, base: [], out });
    await expect(capture()).rejects.toEqual(code('no_space'));
    expect(layerFiles(out).filter(existsSync)).toEqual([]);

    await fs.rm(ballast);
    expect((await capture()).dataBytes).toBe(PAGE);
    await rig.blockd.finish(top);
    expect(await (await rig.disk([top], disk.model)).served()).toBe(digest(disk.model));
  });

  test('after kill -9, a restart clears up, and flushed data is recovered', async () => {
    const neighbour = await rig.daemon('neighbour');
    const theirs = await neighbour.openMemory({ layers: [await rig.layer(image)], sizeBytes });
    const devices = await ublkDevices();
    const top = rig.path();
    const disk = await rig.disk([], Buffer.alloc(MIB), top);
    await rig.blockd.openMemory({ layers: [], sizeBytes });
    await disk.write(PAGE, noise(1, 3 * PAGE));
    await disk.file.sync();
    await expect(rig.blockd.recover(top)).rejects.toEqual(code('invalid'));

    // The worst moment: blockd is itself waiting for writes to one of its devices.
    const busy = await rig.disk([], Buffer.alloc(32 * MIB));
    await busy.write(0, busy.model);
    await busy.file.close();
    const written = (await stats(busy.disk.id)).writtenBytes;
    const flush = rig.blockd.flush(busy.disk.id).catch(() => 'cut short');
    if (written < 32 * MIB) while ((await stats(busy.disk.id)).writtenBytes === written);
    process.kill(rig.blockd.pid, 'SIGKILL');
    await flush;
    expect(await rig.blockd.exited).toContain('SIGKILL');
    await expect(rig.blockd.stats()).rejects.toEqual(code('unavailable'));
    await disk.file.close().catch(() => 'a dead mount cannot be told');
    rig.blockd = await rig.daemon('run');
    expect(await ublkDevices()).toEqual(devices);
    expect(digest(await fs.readFile(theirs.path))).toBe(digest(image));

    const layer = await rig.blockd.recover(top);
    expect(await rig.blockd.recover(top)).toEqual(layer);
    const recovered = await rig.disk([top], disk.model);
    expect(await recovered.served()).toBe(digest(disk.model));
    await recovered.file.close();
    await rig.blockd.stop();
    expect(await rig.blockd.exited).toBe('blockd exited with code 0');
    expect(await mounts()).not.toContain(rig.blockd.mountDir);
    expect(await ublkDevices()).toEqual(devices);
  });

  test('it cleans up and exits when its owner is gone', async () => {
    const [socket, mount] = [join(rig.dir, 'own.sock'), join(rig.dir, 'own')];
    const args = ['serve', '--socket', socket, '--front-end', frontEnd, '--mount', mount];
    const child = spawn(binary, args);
    await once(child.stdout, 'data');
    expect((await fs.stat(socket)).mode & 0o777).toBe(0o600);
    for (const pipe of [child.stdout, child.stderr, child.stdin]) pipe.destroy();
    expect(await once(child, 'exit')).toEqual([0, null]);
    expect(existsSync(socket)).toBe(false);
    expect(await mounts()).not.toContain(mount);
  });

  test('many exports work at once, under a long path, and leave nothing open', async () => {
    rig.blockd = await rig.daemon('long name, '.repeat(15));
    const descriptors = async () => (await fs.readdir(`/proc/${rig.blockd.pid}/fd`)).length;
    await rig.blockd.stats();
    const before = [await descriptors(), await ublkDevices()];
    const base = await rig.layer(image);
    const clones = Array.from({ length: frontEnd === 'fuse' ? 100 : 12 }, async (_, clone) => {
      const disk = await rig.disk([base], image);
      const memory = await rig.blockd.openMemory({ layers: [base], sizeBytes });
      await disk.write(PAGE, noise(clone, PAGE));
      await disk.file.sync();
      expect(digest(await readAt(disk.disk.path, 0, 2 * PAGE))).toBe(
        digest(disk.model.subarray(0, 2 * PAGE)),
      );
      await disk.file.close();
      await Promise.all([rig.blockd.close(disk.disk.id), rig.blockd.close(memory.id)]);
    });
    await Promise.all(clones);
    await fs.rm(base);
    await eventually(async () =>
      expect([await descriptors(), await ublkDevices()]).toEqual(before),
    );
  });

  test('bad requests get errors that name the cause', async () => {
    const { blockd } = rig;
    const [base, top] = [await rig.layer(image), rig.path()];
    const { disk } = await rig.disk([base], image, top);
    const open = (change: object) =>
      blockd.openDisk({ layers: [base], top: rig.path(), sizeBytes, ...change });
    const cases: [() => Promise<unknown>, string, RegExp][] = [
      [() => open({ colour: 'red' }), 'invalid', /colour/],
      [() => open({ sizeBytes: sizeBytes + 1 }), 'invalid', /multiple of 4096/],
      [() => open({ sizeBytes: PAGE }), 'invalid', /hold an image of 1048576/],
      [() => open({ top }), 'invalid', /unfinished top/],
      [() => open({ top: base }), 'invalid', /exists already/],
      [() => open({ layers: [join(rig.dir, 'absent')] }), 'not_found', /absent/],
      [() => blockd.flush('nobody'), 'not_found', /nobody/],
      [() => blockd.finish(top), 'invalid', /not sealed/],
      [() => blockd.seal(disk.id, top), 'invalid', /unfinished top/],
      [() => blockd.sync(['x'.repeat(MIB)]), 'invalid', /1 MiB/],
      [() => flattenLayers(binary, [base], base), 'invalid', /exists/],
    ];
    for (const [call, name, message] of cases) {
      await expect(call()).rejects.toMatchObject({
        code: name,
        message: expect.stringMatching(message),
      });
    }
    expect((await blockd.stats()).exports).toHaveLength(1);
  });
});
