import { randomUUID } from 'node:crypto';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { loadAssets, readImageDir } from '@offshoot/assets';
import { Blockd } from '@offshoot/block-client';
import { GuestClient } from '@offshoot/guest-client';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import type { Vm, VmmDriver } from '../driver';
import { reclaimVms } from '../jails';
import { createFirecrackerDriver } from './index';

// What every VMM must do is in the contract suite. This is what only Firecracker has.
const wanted = process.env.OFFSHOOT_VMM === 'firecracker';
if (!wanted) console.log('skipped: `npm run test:firecracker` runs the tests of real Firecracker');

const timeoutScale = Number(process.env.OFFSHOOT_TIMEOUT_SCALE ?? 1);
const deadlineMs = 60_000 * timeoutScale;
const shape = { vcpus: 1, memoryMib: 256 };
const memoryBytes = shape.memoryMib * 2 ** 20;

interface Snapshot {
  disk: string[];
  memory: string[];
  deviceState: Buffer;
}

describe.runIf(wanted)('Firecracker', () => {
  let dir: string;
  let runDir: string;
  let blockd: Blockd;
  let driver: VmmDriver;
  let diskBytes: number;
  let booted: Snapshot;
  const newLayer = () => join(dir, `${randomUUID()}.lsmt`);

  async function attend(vm: Vm, from: Omit<Snapshot, 'deviceState'>) {
    const disk = await blockd.openDisk({
      layers: from.disk,
      top: newLayer(),
      sizeBytes: diskBytes,
    });
    const memory = await blockd.openMemory({ layers: from.memory, sizeBytes: memoryBytes });
    const agent = new GuestClient(() => vm.connect());
    const stacks = { disk: [...from.disk], memory: [...from.memory] };
    return {
      vm,
      spec: { shape, disk, memory },
      hello: () => agent.call('hello', {}, { deadlineMs }),
      async sh(script: string) {
        const id = randomUUID();
        const start = { id, script, user: 'root', stdin: 'closed' as const };
        await agent.call('command.start', start, { deadlineMs });
        const offsets = { stdoutOffset: 0, stderrOffset: 0, maxBytes: 4096 };
        const read = { id, ...offsets, waitMs: deadlineMs, until: 'end' as const };
        return `${(await agent.call('command.read', read)).payload}`.trim();
      },
      async capture(): Promise<Snapshot> {
        const out = newLayer();
        const frozen = await vm.freeze({ base: stacks.memory, out });
        const { sealed } = await blockd.seal(disk.id, newLayer());
        await vm.resume();
        if (sealed) stacks.disk.push((await blockd.finish(sealed)).path);
        await frozen.finishMemory();
        await frozen.commit();
        stacks.memory.push(out);
        return { ...structuredClone(stacks), deviceState: frozen.deviceState };
      },
      async end() {
        agent.close('the test is over');
        await vm.destroy();
        await Promise.all([blockd.close(disk.id), blockd.close(memory.id)]);
      },
    };
  }

  async function restore(snapshot: Snapshot) {
    const guest = await attend(await driver.spawn(shape), snapshot);
    onTestFinished(guest.end);
    await guest.vm.restore({ ...guest.spec, deviceState: snapshot.deviceState });
    await guest.hello();
    return guest;
  }

  beforeAll(async () => {
    const assets = loadAssets();
    dir = fs.mkdtempSync(join(tmpdir(), 'firecracker-'));
    runDir = join(dir, 'a folder deeper than a socket path may be '.repeat(4));
    const frontEnd = process.env.OFFSHOOT_FRONT_END === 'fuse' ? 'fuse' : 'ublk';
    blockd = await Blockd.start({ binary: assets.blockd, runDir: dir, frontEnd });
    driver = await createFirecrackerDriver({
      ...assets.firecracker!,
      runDir,
      blockd,
      timeoutScale,
    });

    const image = readImageDir(assets.baseImage.dir);
    diskBytes = image.sizeBytes;
    const disk = image.layers.map(({ file }) => join(assets.baseImage.dir, file));
    const guest = await attend(await driver.spawn(shape), { disk, memory: [] });
    try {
      const files = { kernelPath: assets.kernel.path, initramfsPath: assets.initramfs.path };
      await guest.vm.boot({ ...guest.spec, ...files });
      await guest.hello();
      await guest.sh('true');
      booted = await guest.capture();
    } finally {
      await guest.end();
    }
  });

  afterAll(async () => {
    const leftovers = await reclaimVms(runDir);
    await blockd?.stop();
    fs.rmSync(dir, { recursive: true, force: true });
    expect(leftovers).toBe(0);
  });

  test('runs under seccomp, with a uid, a cgroup and a network of its own', async () => {
    const { vm, sh } = await restore(booted);
    const other = await driver.spawn(shape);
    onTestFinished(() => other.destroy());
    const about = (pid: number, name: string) => fs.readFileSync(`/proc/${pid}/${name}`, 'utf8');
    const traits = (pid: number) => [
      /^Uid:.*/m.exec(about(pid, 'status'))![0],
      about(pid, 'cgroup'),
      fs.readlinkSync(`/proc/${pid}/ns/net`),
      fs.readlinkSync(`/proc/${pid}/ns/mnt`),
    ];
    expect(new Set([vm.pid, other.pid, process.pid].flatMap(traits)).size).toBe(12);

    for (const thread of fs.readdirSync(`/proc/${vm.pid}/task`)) {
      const status = about(vm.pid, `task/${thread}/status`);
      // KVM adds a thread of the kernel's own to the process.
      if (/^Name:\skvm-/.test(status)) continue;
      expect(status).toMatch(/^Seccomp:\s2$/m);
      expect(status).toMatch(/^CapEff:\s0+$/m);
    }
    expect(about(vm.pid, 'net/dev').match(/\w+(?=:)/g)).toEqual(['lo', 'tap0']);
    expect(about(vm.pid, 'net/route').trim().split('\n')).toHaveLength(1);
    expect(about(vm.pid, 'net/if_inet6')).toBe('');
    expect(await sh('cat /sys/block/vda/queue/write_cache')).toBe('write back');
    expect(await sh('cat /sys/block/vd[b-z]/size')).toBe('8\n8\n8\n8\n8');
  });

  test('a failed snapshot loses no page, and the layer after it is still small', async () => {
    const guest = await restore(booted);
    const sum = await guest.sh('head -c 4M /dev/urandom | tee /dev/shm/data | md5sum');
    // With the jail all but full, Firecracker fails part of the way through its diff.
    const jailRoot = `/proc/${guest.vm.pid}/root`;
    const { bavail, bsize } = fs.statfsSync(jailRoot);
    fs.writeFileSync(join(jailRoot, 'filler'), Buffer.alloc(bavail * bsize - 2 ** 20));
    await expect(guest.capture()).rejects.toThrow(/refused PUT \/snapshot\/create/);
    fs.rmSync(join(jailRoot, 'filler'));
    await guest.vm.resume();
    expect(await guest.sh('md5sum </dev/shm/data')).toBe(sum);

    const snapshot = await guest.capture();
    expect(fs.statSync(snapshot.memory.at(-1)!).size).toBeLessThan(memoryBytes / 8);
    expect(await (await restore(snapshot)).sh('md5sum </dev/shm/data')).toBe(sum);
  });

  test('memory that the guest frees goes back to the host', async () => {
    const { vm, sh } = await restore(booted);
    const anonymousMib = () =>
      Number(/^RssAnon:\s+(\d+)/m.exec(fs.readFileSync(`/proc/${vm.pid}/status`, 'utf8'))![1]) /
      1024;
    await sh('head -c 64M /dev/zero >/dev/shm/data');
    const fullMib = anonymousMib();
    await sh('rm /dev/shm/data');
    await expect.poll(anonymousMib, { timeout: deadlineMs }).toBeLessThan(fullMib - 16);
  });

  test('a panic ends the VMM, whose cause keeps just the reason', async () => {
    const { vm, sh } = await restore(booted);
    // The guest dies before it can answer.
    sh('seq 500 >/dev/console; echo c >/proc/sysrq-trigger').catch(() => undefined);
    const { cause } = await vm.exited;
    expect(cause).toMatch(/exited with code 0.*Kernel panic.*sysrq/);
    expect(cause.length).toBeLessThan(4096);
  });

  test('damaged device state is refused, with the reason', async () => {
    const deviceState = booted.deviceState.subarray(0, 1000);
    await expect(restore({ ...booted, deviceState })).rejects.toThrow(/snapshot/i);
  });
});
