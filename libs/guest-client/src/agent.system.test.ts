import { execFileSync } from 'node:child_process';
import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { releaseBinary } from '@offshoot/assets';
import { importLayer } from '@offshoot/block-client';
import { Rig } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { describeCaptures } from './agent-suite/captures';
import { describeChannel } from './agent-suite/channel';
import { describeCommands } from './agent-suite/commands';
import { describeFiles } from './agent-suite/files';
import { describeIdentity } from './agent-suite/identity';
import { describePressure } from './agent-suite/pressure';
import { describeShells } from './agent-suite/shells';
import { identity, refused, TestGuest } from './agent-suite/test-guest';
import { writeFileStream } from './index';

/** Small, so that running out of memory and of processes is quick. */
const shape = { vcpus: 1, memoryMib: 256 };
let rig: Rig;

beforeAll(async () => void (rig = await Rig.start()));
afterAll(() => rig?.stop());

describe('the agent in the base image', () => {
  const guest = new TestGuest();

  beforeAll(async () => void guest.attach(await rig.boot({ shape })));
  afterAll(() => rig.endGuests());

  describeIdentity(guest);
  describeCaptures(guest, (saved) => rig.restore(saved));
  describeCommands(guest);
  describeShells(guest);

  describe('behind a channel that can be cut', () => {
    beforeAll(() => guest.newSession());
    describeFiles(guest);
    describeChannel(guest);
    describePressure(guest);
  });
});

describe('the agent in an empty image', () => {
  const guest = new TestGuest();
  const diskBytes = 8 * 2 ** 20;

  beforeAll(async () => {
    const [raw, layer] = [join(rig.dir, 'empty.raw'), rig.newLayer()];
    const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
    execFileSync('mke2fs', ['-q', '-t', 'ext4', raw, `${diskBytes / 1024}k`], { env });
    await importLayer(rig.assets.blockd, raw, layer);
    guest.attach(await rig.boot({ shape, disk: [layer], diskBytes }));
  });

  it('takes an identity', async () => {
    await guest.client.call('hello', { identity: identity('bare') });
    expect(await guest.cat('/etc/hostname')).toBe('bare\n');
    expect(await guest.cat('/etc/hosts')).toMatch(/\tlocalhost\n[^]*\tbare /);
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
