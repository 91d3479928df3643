/** The part of the front ends' contract that is about a change of owner. Not part of the library. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { mkdir, readFile, rm } from 'node:fs/promises';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { blockdBinary } from '@offshoot/assets';
import { expect, test, vi } from 'vitest';
import { FakeSupplier } from './fake-supplier';
import { readPage } from './test-blob-contract';
import { digest, MIB, noise, PAGE, type Rig } from './test-rig';
import type { FrontEnd } from './types';

const image = noise('owner', 2 * MIB);
const sizeBytes = image.length;
const COLD = 100;
const eventually = (check: () => unknown) => vi.waitFor(check, { timeout: 120_000 });

export function ownerContract(current: () => Rig, frontEnd: FrontEnd): void {
  test('a new owner gets the exports, and is asked for what the last one never supplied', async () => {
    const rig = current();
    const first = await rig.own('startLingering');
    const base = await rig.blob(await rig.layer(image));
    const [bottom, middle, top] = [rig.path(), rig.path(), rig.path()];
    const disk = await rig.disk([base], image, bottom);
    const { id, path } = disk.disk;
    const memory = await first.openMemory({ layers: [base], sizeBytes });
    await disk.write(PAGE, noise(1, PAGE));
    await first.seal(id, middle);
    await first.finish(bottom);
    await disk.write(2 * PAGE, noise(2, PAGE));
    await first.seal(id, top);

    const coldBase = await rig.blob(await rig.layer(noise('cold', MIB)));
    rig.blobs.stall();
    const waiting = readPage(path, COLD);
    const opening = first.openMemory({ layers: [coldBase], sizeBytes }).catch(() => undefined);
    await eventually(() => expect(new Set(rig.blobs.asked.map((a) => a.digest)).size).toBe(2));
    rig.blobs.answer = (bytes) => bytes;
    const second = await rig.own('adopt');

    expect(await waiting).toEqual(image.subarray(COLD * PAGE, (COLD + 1) * PAGE));
    const superseded = { code: 'unavailable', message: 'blockd has a new owner' };
    await expect(first.close(id)).rejects.toMatchObject(superseded);
    // It may have ended just before the change, and is then listed like any other.
    const late = (await opening)?.id;
    const listed = (await second.list()).filter((each) => each.id !== late);
    expect(listed).toHaveLength(2);
    expect(listed).toContainEqual({ ...memory, stack: { layers: [base], tops: [] } });
    const stack = { layers: [base, bottom], tops: [middle, top] };
    expect(listed).toContainEqual({ ...disk.disk, stack });
    await second.finish(middle);
    expect(await disk.served()).toBe(digest(disk.model));
    await disk.file.close();
    await second.stop();
    expect(await first.exited).toBe('blockd exited with code 0');
  });

  test('a blockd that falls silent is killed, and cannot be adopted', async () => {
    const rig = current();
    const { pid } = await rig.own('startLingering');
    const blockd = await rig.own('adopt', { silenceMs: 2000 });
    process.kill(pid, 'SIGSTOP');
    const call = blockd.stats().catch((error: unknown) => error);
    await expect(rig.own('adopt', { silenceMs: 100 })).rejects.toThrow('no answer to own');
    expect(await blockd.exited).toBe('blockd did not answer for 2 s, and was killed');
    expect(await call).toMatchObject({ code: 'unavailable' });
    await eventually(() => expect(rig.own('adopt')).rejects.toThrow('blockd has ended'));
  });

  test('a blockd of another front end or version is refused, with the reason', async () => {
    const rig = current();
    await rig.own('startLingering');
    await expect(rig.own('adopt', { frontEnd: 'none' })).rejects.toThrow(`through ${frontEnd}`);

    const runDir = join(rig.dir, 'later');
    await mkdir(runDir);
    const error = { code: 'invalid', message: 'this blockd speaks protocol version 9' };
    const fakeBlockd = createServer((socket) =>
      socket.on('data', (line) => {
        if (line.includes('"own"')) socket.end(`${JSON.stringify({ id: 1, error })}\n`);
      }),
    );
    await once(fakeBlockd.listen(join(runDir, 'blockd.sock')), 'listening');
    const blobs = new FakeSupplier(runDir);
    await expect(rig.own('adopt', { runDir, blobs })).rejects.toMatchObject(error);
    fakeBlockd.close();
  });

  test.each(['time passes', 'its socket is removed'])(
    'with no owner, a lingering blockd ends when %s',
    async (event) => {
      const { dir } = current();
      const [socket, mount] = [join(dir, 'alone.sock'), join(dir, 'alone')];
      const args = ['serve', '--socket', socket, '--front-end', frontEnd, '--mount', mount];
      const lingerMs = event === 'time passes' ? '100' : '3600000';
      const child = spawn(blockdBinary(), [...args, '--linger-ms', lingerMs]);
      const ended = once(child, 'exit');
      await once(child.stdout, 'data');
      if (event !== 'time passes') await rm(socket);
      expect(await ended).toEqual([0, null]);
      expect(existsSync(socket)).toBe(false);
      expect(await readFile('/proc/self/mounts', 'utf8')).not.toContain(mount);
    },
  );
}
