import { spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  existsSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  statSync,
} from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { clearNode } from '@offshoot/block-client';
import { reclaimVms, uptimeMs, Warden } from '@offshoot/vmm';
import { Rig, type Guest, type SavedGuest } from './rig';
import type { Legacy } from './vmm-contract-owner';
import { TIMEOUT_SCALE, waitFor } from './wait';

// What every VMM driver must do. OFFSHOOT_VMM and OFFSHOOT_FRONT_END choose which one runs.
const MIB = 2 ** 20;
const shape = { vcpus: 1, memoryMib: 256 };
const isRoot = process.getuid!() === 0;

/** Incompressible bytes that live in guest memory alone. */
const fill = (guest: Guest, name: string, mib: number) =>
  guest.sh(
    `dd if=/dev/urandom of=/dev/shm/${name} bs=1M count=${mib} status=none; cksum </dev/shm/${name}`,
  );
const sum = (guest: Guest, name: string) => guest.sh(`cksum </dev/shm/${name}`);
const topBytes = ({ memory }: SavedGuest) => statSync(memory.at(-1)!).size;
const isAlive = (pid: number) =>
  existsSync(`/proc/${pid}`) && !/\) Z /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));

const isStopped = (pid: number) => /\) T /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));

describe('a VMM driver', () => {
  let rig: Rig;
  let template: SavedGuest;
  let sharedSum: string;

  beforeAll(async () => {
    rig = await Rig.start();
    const { name, version, accelerator } = rig.driver.identity;
    console.log(`testing ${name} ${version} on ${accelerator} with ${rig.blockd.frontEnd}`);
    const booted = await rig.boot({ shape });
    sharedSum = await fill(booted, 'shared', 8);
    template = await booted.capture();
    await rig.endGuests();
  });
  afterEach(() => rig.endGuests());
  afterAll(() => rig?.stop());

  test('gives a guest a NIC, spare drives and a balloon that reports free pages', async () => {
    const guest = await rig.restore(template);
    const facts = await guest.sh(`ls /sys/class/net /sys/block
      cut -c6 /sys/bus/virtio/drivers/virtio_balloon/virtio*/features`);
    expect(facts).toMatch(/\beth0\b/);
    expect(facts.match(/\bvd[a-z]\b/g)).toHaveLength(6);
    expect(facts.at(-1)).toBe('1');
  });

  test('restores memory and disk through three generations, while each parent goes on', async () => {
    const guests = [await rig.restore(template)];
    for (const generation of [0, 1, 2]) {
      const parent = guests[generation]!;
      await parent.sh(`echo ${generation} >>/dev/shm/line; echo ${generation} >>/line; sync /line`);
      const saved = await parent.capture();
      await parent.sh('echo later >>/dev/shm/line; echo later >>/line; sync /line');
      guests.push(await rig.restore(saved));
    }
    const read = 'echo $(cat /dev/shm/line) / $(dd if=/line iflag=direct status=none)';
    expect(await guests[3]!.sh(read)).toBe('0 1 2 / 0 1 2');
    expect(await guests[1]!.sh(read)).toBe('0 1 later / 0 1 later');
  });

  test('stores in a memory layer only what changed since the last committed capture', async () => {
    const guest = await rig.restore(template);
    const expected = await fill(guest, 'big', 24);
    const first = await guest.capture();
    const second = await guest.capture();
    expect(topBytes(first)).toBeGreaterThan(24 * MIB);
    expect(topBytes(second)).toBeLessThan(4 * MIB);
    expect(await sum(await rig.restore(second), 'big')).toBe(expected);
  });

  test('loses no page to a capture that failed, or that was never committed', async () => {
    const guest = await rig.restore(template);
    const sums = [await fill(guest, 'a', 2)];
    await guest.capture({ commit: false });
    sums.push(await fill(guest, 'b', 2));
    await expect(guest.capture({ out: join(rig.dir, 'no such folder/x.lsmt') })).rejects.toThrow();
    sums.push(await fill(guest, 'c', 2));
    const saved = await guest.capture();
    expect(saved.memory).toHaveLength(template.memory.length + 1);
    const clone = await rig.restore(saved);
    expect(await clone.sh('for f in a b c; do cksum </dev/shm/$f; done')).toBe(sums.join('\n'));
  });

  test('loses no page that is written between the captures of a large guest', async () => {
    const guest = await rig.restore(template);
    // Each write lands on pages that the capture before it has read.
    const scribble = (mib: number) =>
      guest.sh(
        `dd if=/dev/urandom of=/dev/shm/big bs=1M seek=${mib} count=1 conv=notrunc status=none`,
      );
    await guest.sh('dd if=/dev/zero of=/dev/shm/big bs=1M count=40 status=none');
    await guest.capture();
    await scribble(1);
    await guest.capture();
    await scribble(2);
    await guest.capture({ commit: false });
    await scribble(3);
    await guest.capture();
    await scribble(1);
    const saved = await guest.capture();
    const head = (each: Guest) => each.sh('head -c 5M /dev/shm/big | cksum');
    expect(topBytes(saved)).toBeLessThan(6 * MIB);
    expect(await head(await rig.restore(saved))).toBe(await head(guest));
  });

  test('serves a second clone from the page cache that the first one filled', async () => {
    const saved = await (await rig.restore(template)).capture();
    const first = await rig.restore(saved);
    const stats = async () => (await rig.blockd.stats(first.served.memory.id)).exports[0]!;
    expect(await sum(first, 'shared')).toBe(sharedSum);
    const afterFirst = await stats();
    expect(afterFirst.readBytes).toBeGreaterThan(8 * MIB);
    expect(afterFirst.readBytes).toBeLessThan((shape.memoryMib / 2) * MIB);

    const second = await rig.restore(saved);
    expect(await sum(second, 'shared')).toBe(sharedSum);
    const afterSecond = await stats();
    // QEMU's balloon drops from the shared cache each block of 2 MiB that a guest reports as free.
    const droppedBytes = rig.driver.identity.name === 'qemu' ? 2 * MIB : 0;
    expect(afterSecond.rereadBytes - afterFirst.rereadBytes).toBeLessThanOrEqual(droppedBytes);
    expect(afterSecond.readBytes - afterFirst.readBytes).toBeLessThan(afterFirst.readBytes / 4);

    await first.sh('echo mine >/dev/shm/shared');
    expect(await sum(second, 'shared')).toBe(sharedSum);
  });

  test('gives memory that a guest frees back to the host', async () => {
    const guest = await rig.restore(template);
    const privateMib = () =>
      Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`/proc/${guest.vm.pid}/status`, 'utf8'))![1]) /
      1024;
    await guest.sh('dd if=/dev/zero of=/dev/shm/big bs=1M count=80 status=none');
    const full = privateMib();
    await guest.sh('rm /dev/shm/big');
    await waitFor(() => expect(privateMib()).toBeLessThan(full - 40));
    expect(await sum(await rig.restore(await guest.capture()), 'shared')).toBe(sharedSum);
  });

  test('confines the VMM', async () => {
    const pids = [(await rig.restore(template)).vm.pid, (await rig.restore(template)).vm.pid];
    const about = (pid: number, name: string) => readFileSync(`/proc/${pid}/${name}`, 'utf8');
    const distinct = (trait: (pid: number) => string) =>
      new Set([...pids, process.pid].map(trait)).size;
    for (const namespace of ['net', 'mnt']) {
      expect(distinct((pid) => readlinkSync(`/proc/${pid}/ns/${namespace}`))).toBe(3);
    }
    expect(about(pids[0]!, 'status')).toMatch(/^Seccomp:\s2$/m);
    expect(about(pids[0]!, 'status')).toMatch(/^CapEff:\s0+$/m);
    expect(existsSync(`/proc/${pids[0]}/root/etc/passwd`)).toBe(false);
    if (!isRoot) return console.log('not checked without root: a uid and a cgroup for each VM');
    expect(distinct((pid) => /^Uid:.*/m.exec(about(pid, 'status'))![0])).toBe(3);
    expect(distinct((pid) => about(pid, 'cgroup'))).toBe(3);
  });

  test('reports a VMM that dies, and refuses state that is not its own', async () => {
    const guest = await rig.restore(template);
    process.kill(guest.vm.pid, 'SIGKILL');
    expect((await guest.vm.exited).cause).toMatch(/SIGKILL|137/);
    await expect(guest.vm.freeze({ base: [], out: rig.newLayer() })).rejects.toThrow(/VMM/);
    const deviceState = Buffer.from('this is not device state');
    await expect(rig.restore({ ...template, deviceState })).rejects.toThrow();
  });

  test('adopts the guests of a killed owner, even in a capture, and loses no page', async () => {
    const dir = mkdtempSync(join(rig.dir, 'adoption-'));
    onTestFinished(() => clearNode(rig.assets.blockd, dir));
    const script = join(import.meta.dirname, 'vmm-contract-owner.ts');
    const owner = spawn(process.execPath, ['--import', 'tsx', script, dir], {
      stdio: ['pipe', 'pipe', 'inherit'],
    });
    const ended = once(owner, 'exit');
    owner.stdin.end(JSON.stringify(template));
    const [line] = await Promise.race([once(createInterface(owner.stdout), 'line'), ended]);
    const { busy, stalled, doomed } = JSON.parse(line) as Legacy;
    owner.kill('SIGKILL');
    await ended;
    process.kill(doomed.record.vm.pid, 'SIGKILL');
    await waitFor(() => !isAlive(doomed.record.vm.pid));
    // As a warden would. A stopped VMM is adopted all the same.
    process.kill(stalled.record.vm.pid, 'SIGSTOP');

    const heir = await Rig.start({ dir, blockd: 'adopt' });
    await expect(heir.adopt(doomed.record)).rejects.toThrow('the VMM has ended');
    const guests = [await heir.adopt(busy.record), await heir.adopt(stalled.record)];
    expect(await reclaimVms(dir, new Set(guests.map(({ vm }) => vm.id)))).toBe(1);
    for (const [index, { sums }] of [busy, stalled].entries()) {
      const guest = guests[index]!;
      guest.vm.thaw();
      await guest.vm.resume();
      await guest.hello(null);
      const later = await fill(guest, 'later', 1);
      const clone = await heir.restore(await guest.capture());
      const read = `cd /dev/shm; for f in committed abandoned later; do cksum <$f; done
        dd if=/on-disk iflag=direct bs=1M status=none | cksum`;
      const { committed, abandoned, onDisk } = sums;
      expect(await clone.sh(read)).toBe([committed, abandoned, later, onDisk].join('\n'));
    }

    const [panicking, other] = guests as [Guest, Guest];
    // The guest dies before it can answer.
    panicking.sh('echo c >/proc/sysrq-trigger').catch(() => undefined);
    expect((await panicking.vm.exited).cause).toMatch(/Kernel panic.*sysrq/);
    await heir.endGuests();
    await waitFor(() => !isAlive(other.vm.pid));
    expect(readdirSync(join(dir, 'jails'))).toEqual([]);
    await heir.blockd.stop();
  });

  test('is stopped by the warden when the lease runs out, and goes on when thawed', async () => {
    const guest = await rig.restore(template);
    const empty = await rig.driver.spawn(shape);
    const patience = { lingerMs: 60_000 * TIMEOUT_SCALE, timeoutScale: TIMEOUT_SCALE };
    const warden = await Warden.open({ binary: rig.assets.blockd, runDir: rig.dir, ...patience });
    try {
      await warden.renew(uptimeMs() + 200);
      await waitFor(() => isStopped(guest.vm.pid) && isStopped(empty.pid));
      await warden.renew(uptimeMs() + 3600_000);
      await rig.driver.killAllBut(new Set([guest.vm.id]));
      expect((await empty.exited).cause).toMatch(/SIGKILL/);
      guest.vm.thaw();
      expect(await sum(guest, 'shared')).toBe(sharedSum);
    } finally {
      await Promise.all([warden.stop(), empty.destroy()]);
    }
  });

  test('leaves nothing after destroy, and reclaims what a crash leaves', async () => {
    const jails = join(rig.dir, 'jails');
    const [ended, orphan] = [await rig.restore(template), await rig.restore(template)];
    const cgroups = readdirSync(jails).flatMap((id) =>
      readFileSync(join(jails, id, 'cgroups'), 'utf8')
        .split('\n')
        .filter(Boolean),
    );
    await ended.vm.destroy();
    await ended.vm.destroy();
    expect(readdirSync(jails)).toHaveLength(1);

    expect(await reclaimVms(rig.dir)).toBe(1);
    await waitFor(() => expect([ended.vm.pid, orphan.vm.pid].filter(isAlive)).toEqual([]));
    expect(readdirSync(jails)).toEqual([]);
    expect(cgroups.filter((dir) => existsSync(dir))).toEqual([]);
  });
});
