import { createReadStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { releaseBinary } from '@offshoot/assets';
import { Rig } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { describeCaptures } from './agent-suite/captures';
import { describeChannel } from './agent-suite/channel';
import { describeCommands } from './agent-suite/commands';
import { makeDisk } from './agent-suite/disks';
import { describeFiles } from './agent-suite/files';
import { describeIdentity } from './agent-suite/identity';
import { describeOddImage } from './agent-suite/images';
import { describeKernel } from './agent-suite/kernel';
import { describePressure } from './agent-suite/pressure';
import { describeShells } from './agent-suite/shells';
import { identity, refused, TestGuest } from './agent-suite/test-guest';
import { describeTools } from './agent-suite/tools';
import { writeFileStream } from './index';

/** Small, so that running out of memory and of processes is quick. */
const shape = { vcpus: 1, memoryMib: 256 };
let rig: Rig;

beforeAll(async () => void (rig = await Rig.start()));
afterAll(() => rig?.stop());

describe('the agent in the base image', () => {
  const guest = new TestGuest();
  const diskBytes = 20 * 2 ** 30;

  beforeAll(async () => void guest.attach(await rig.boot({ shape, diskBytes })));
  afterAll(() => rig.endGuests());

  it('grows its filesystem to fill the disk, and zeroes no inode table', async () => {
    const { totalBytes } = await guest.client.call('file.usage', { path: '/' });
    expect(totalBytes).toBeGreaterThan(diskBytes * 0.97);
    expect(await guest.cat('/proc/mounts')).toMatch(/ \/ ext4 \S*,noinit_itable/);
    // The new tables have 192 MiB.
    const sectorsWritten = (await guest.cat('/sys/block/vda/stat')).trim().split(/ +/)[6];
    expect(Number(sectorsWritten) * 512).toBeLessThan(48 * 2 ** 20);
  });

  describeIdentity(guest);
  describeCaptures(guest, (saved) => rig.restore(saved));
  describeCommands(guest);
  describeShells(guest);
  describeKernel(guest);
  describeTools(guest, () => rig);

  describe('behind a channel that can be cut', () => {
    beforeAll(() => guest.newSession());
    describeFiles(guest);
    describeChannel(guest);
    describePressure(guest);
  });
});

describeOddImage(() => rig, shape);

describe('the agent in an empty image', () => {
  const guest = new TestGuest();

  beforeAll(async () => {
    guest.attach(await rig.boot({ shape, ...(await makeDisk(rig, 8 * 2 ** 20)) }));
  });

  it('takes an identity', async () => {
    await guest.client.call('hello', { identity: identity('bare') });
    expect(await guest.cat('/etc/hostname')).toBe('bare\n');
    expect(await guest.cat('/etc/hosts')).toMatch(/\tlocalhost [^]*\tbare /);
  });

  it('says that there is no shell', async () => {
    await refused(guest.run('true'), 'invalid_argument', /neither bash nor sh/);
    await refused(guest.run(['true'], { shell: 'a' }), 'invalid_argument', /neither bash nor sh/);
    expect((await guest.client.call('shell.list', {})).shells).toEqual([]);
  });

  it('runs a static program that was uploaded, as anyone', async () => {
    const file = writeFileStream(guest.client, { path: '/bin/static', mode: 0o755 });
    await pipeline(createReadStream(releaseBinary('guest-agent')), file);
    for (const user of [undefined, '65532:65532']) {
      const { exitCode, err } = await guest.run(['static'], { user });
      expect([exitCode, err]).toEqual([2, expect.stringContaining('runs only as PID 1')]);
    }
  });

  it('unpacks a root filesystem over its own mounts', async () => {
    const pack = ['/proc/1/exe', 'pack', '/etc/hosts', '--as', 'etc/machine-id'];
    await guest.out(['/proc/1/exe', 'unpack', '/'], { input: (await guest.run(pack)).payload });
    expect(await guest.cat('/etc/machine-id')).toContain('localhost');
  });

  it('goes on with a full disk', async () => {
    const fill = async () => {
      for (;;) await guest.put('/fill', Buffer.alloc(2 ** 19), { append: true, truncate: false });
    };
    await refused(fill(), 'no_space');
    expect((await guest.client.call('file.usage', { path: '/' })).availableBytes).toBe(0);

    // The complaint about a program's name is the only long output to be had here.
    const name = 'x'.repeat(130_000);
    const lossy = await guest.run([name]);
    expect(lossy.exitCode).toBe(126);
    expect(lossy.stderr.length).toBeLessThan(name.length);
    const end = await guest.read(lossy.id, { stderrOffset: lossy.stderr.length });
    expect(end.err).toMatch(/x: File name too long\n$/);
    const lossless = await guest.run([name], { lossless: true });
    expect(lossless.err).toBe(`${name}: File name too long\n`);
  });
});
