/** The part of the front ends' contract that is about blob layers. Not part of the library. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { expect, test, vi } from 'vitest';
import { digest, MIB, noise, PAGE, run, type Rig } from './test-rig';

const image = noise('blob', 2 * MIB);
const sizeBytes = image.length;
const page = (number: number) => image.subarray(number * PAGE, (number + 1) * PAGE);
/** Pages in chunks that opening the blob does not fetch. */
const [COLD, COLDER, COLDEST] = [100, 200, 300];

function pageArgs(path: string, number: number): string[] {
  return [`if=${path}`, 'iflag=direct', 'bs=4096', `skip=${number}`, 'count=1', 'status=none'];
}

/** In another process and past the kernel's cache. Gives null if the read fails. */
export function readPage(path: string, number: number): Promise<Buffer | null> {
  const read = run('dd', pageArgs(path, number), { encoding: 'buffer' });
  return read.then(({ stdout }) => stdout).catch(() => null);
}

export function blobContract(current: () => Rig): void {
  const asked = (count: number) =>
    vi.waitFor(() => expect(current().blobs.asked.length).toBeGreaterThanOrEqual(count), {
      timeout: 120_000,
    });

  test('a disk over a blob is written, sealed, compacted and rebased onto a blob', async () => {
    const rig = current();
    const { blockd, blobs } = rig;
    const disk = await rig.disk([await rig.blob(await rig.layer(image))], image);
    const { id, path } = disk.disk;
    blobs.answer = () => Promise.reject(new Error('the store is down'));
    expect(await readPage(path, COLD)).toBeNull();
    const [stats] = (await blockd.stats(id)).exports;
    expect(stats?.errors).toBeGreaterThan(0);
    expect(stats?.corruptReads).toBe(0);
    blobs.answer = (bytes) => bytes;
    expect(await readPage(path, COLD)).toEqual(page(COLD));
    // udev may have read other parts of a ublk device.
    expect(await blockd.servedRanges(id)).toContainEqual([COLD * PAGE, PAGE]);

    await disk.write(COLDER * PAGE + 512, noise(1, 512));
    const first = await rig.snapshot(disk);
    await disk.write(COLDEST * PAGE - 512, noise(2, 2 * PAGE));
    const replace = [first, await rig.snapshot(disk)];
    const merged = await blockd.compact({ layers: replace, out: rig.path(), bottom: false });
    await blockd.rebase(id, { replace, with: await rig.blob(merged.path, { algorithm: 'lz4' }) });
    await blockd.flush(id);
    expect(await disk.served()).toBe(digest(disk.model));
  });

  test('a read that waits for the supplier holds up nothing else', async () => {
    const rig = current();
    const { blockd, blobs } = rig;
    const layers = [await rig.blob(await rig.layer(image))];
    const [disk, other] = [await rig.disk(layers, image), await rig.disk(layers, image)];
    const memory = await blockd.openMemory({ layers, sizeBytes });
    const { id, path } = disk.disk;
    const resume = blobs.stall();
    const [patient, closed] = [readPage(other.disk.path, COLD), readPage(path, COLDER)];
    await asked(2);

    expect(await readPage(path, 0)).toEqual(page(0));
    await disk.write(PAGE, noise(3, PAGE));
    await blockd.flush(id);
    await rig.snapshot(disk);
    await blockd.close(id);
    expect(await closed).toBeNull();
    resume();
    expect(await patient).toEqual(page(COLD));

    blobs.stall();
    const stopped = readPage(memory.path, COLDEST);
    await asked(1);
    await blockd.stop();
    expect(await blockd.exited).toMatch(/^blockd exited with code 0/);
    expect(await stopped).toBeNull();
  });

  test('a process that waits for the supplier can be killed', async () => {
    const rig = current();
    const { disk } = await rig.disk([await rig.blob(await rig.layer(image))], image);
    rig.blobs.stall();
    // Buffered, as a VMM reads: on a block device the kernel lets nothing end a direct read.
    const args = pageArgs(disk.path, COLD).filter((arg) => arg !== 'iflag=direct');
    const reader = spawn('dd', args, { stdio: 'ignore' });
    const ended = once(reader, 'exit');
    await asked(1);
    reader.kill('SIGKILL');
    expect(await ended).toEqual([null, 'SIGKILL']);
  });
}
