import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { digestOf } from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { KEPT_MS, MIN_CHARGE_BYTES, SPENT_KEPT_MS } from './shelf';
import { MAX_SILENCE_MS, Uploads } from './uploads';

const LIMIT = 4 * 2 ** 20;
let dir;
let uploads;

beforeEach(async ({ onTestFinished }) => {
  vi.useFakeTimers({ toFake: ['Date'] });
  dir = scratchDir(onTestFinished);
  uploads = await Uploads.open(dir, LIMIT);
});
afterEach(() => vi.useRealTimers());

const files = () => ['v1', 'arriving'].flatMap((name) => readdirSync(join(dir, name)));
const send = async (data, project = 'p') =>
  (await uploads.receive(project, digestOf(data), [data])).digest;
const read = (digest, project = 'p') =>
  uploads.use(project, digest, async (path) => readFileSync(path));
const write = (data, from, to, digest = digestOf(data)) =>
  uploads.write('p', {
    digest,
    sizeBytes: data.length,
    offset: from,
    data: data.toString('base64', from, to),
  });
const later = (ms) => {
  vi.setSystemTime(Date.now() + ms);
  return uploads.sweep();
};

describe('arriving', () => {
  it('takes pieces that repeat and overlap, and refuses a gap', async () => {
    const data = randomBytes(1000);
    expect(await write(data, 0, 400)).toMatchObject({ receivedBytes: 400, complete: false });
    expect(await write(data, 0, 100)).toMatchObject({ receivedBytes: 400 });
    await expect(write(data, 500, 600)).rejects.toMatchObject({ code: 'wrong_state' });
    expect(uploads.missing('p', [digestOf(data)])).toHaveLength(1);
    const twins = await Promise.all([write(data, 300, 1000), write(data, 400, 1000)]);
    expect(twins).toMatchObject([{ complete: true }, { complete: true }]);
    expect(await read(digestOf(data))).toEqual(data);
    expect(files()).toHaveLength(1);
  });

  it('takes an empty file either way', async () => {
    const empty = Buffer.alloc(0);
    expect(await write(empty, 0, 0)).toMatchObject({ complete: true });
    expect(await read(await send(empty, 'q'), 'q')).toEqual(empty);
  });

  it('leaves nothing of a wrong digest, a broken stream or a sender that never returns', async () => {
    const [data, other] = [randomBytes(2 ** 21), digestOf(Buffer.from('other'))];
    await expect(write(data, 0, data.length, other)).rejects.toThrow(/have the digest/);
    await expect(uploads.receive('p', other, [data])).rejects.toThrow(/have the digest/);
    async function* broken() {
      yield data;
      throw new Error('hung up');
    }
    await expect(uploads.receive('p', other, broken())).rejects.toThrow('hung up');
    expect(files()).toEqual([]);

    await write(data, 0, 10);
    await later(MAX_SILENCE_MS + 1);
    expect(files()).toEqual([]);
    await send(randomBytes(LIMIT));
  });

  it('keeps whole files over a restart, and no pieces', async () => {
    const digest = await send(Buffer.from('whole'));
    await write(randomBytes(100), 0, 10);
    uploads = await Uploads.open(dir, LIMIT);
    expect(`${await read(digest)}`).toBe('whole');
    expect(files()).toHaveLength(1);
  });

  it("shows a project nothing of another's", async () => {
    const digest = await send(Buffer.from('secret'));
    expect(uploads.missing('q', [digest])).toEqual([digest]);
    await expect(read(digest, 'q')).rejects.toMatchObject({ code: 'not_found' });
    await (await uploads.hold('q', [digest])).release('bad');
    expect(uploads.missing('p', [digest])).toEqual([]);
  });
});

describe('limits', () => {
  it('refuses one that is too large, announced or not', async () => {
    const data = randomBytes(LIMIT + 1);
    await expect(write(data, 0, 1)).rejects.toMatchObject({ code: 'too_large' });
    await expect(send(data)).rejects.toMatchObject({ code: 'too_large' });
    expect(files()).toEqual([]);
  });

  it('counts unfinished and tiny ones towards the total of their project', async () => {
    await write(randomBytes(LIMIT - MIN_CHARGE_BYTES), 0, 1);
    await send(Buffer.from('a'));
    await expect(send(Buffer.from('b'))).rejects.toMatchObject({ code: 'limit_exceeded' });
    await send(Buffer.from('b'), 'q');
  });

  it('makes room by dropping what a job has used', async () => {
    const used = await send(randomBytes(LIMIT));
    await (await uploads.hold('p', [used])).release('used');
    await send(Buffer.from('new'));
    expect(uploads.missing('p', [used])).toEqual([used]);
  });
});

describe('leaving', () => {
  async function image() {
    const layer = await send(Buffer.from('layer'));
    return {
      layer,
      manifest: await send(Buffer.from(JSON.stringify({ layers: [{ digest: layer }] }))),
    };
  }

  it('expires an hour after it was last asked about', async () => {
    const { layer } = await image();
    await later(KEPT_MS - 1);
    uploads.missing('p', [layer]);
    await later(KEPT_MS - 1);
    expect(files()).toHaveLength(1);
    await later(1);
    expect(files()).toEqual([]);
  });

  it('stays, with what its manifest names, while a job holds it, and briefly after', async () => {
    const hold = await uploads.hold('p', [(await image()).manifest]);
    await later(2 * KEPT_MS);
    expect(files()).toHaveLength(2);
    await hold.release('used');
    await later(SPENT_KEPT_MS);
    expect(files()).toEqual([]);
  });

  it.each(['used', 'bad'])(
    'stays, though %s, if somebody else has asked about it meanwhile',
    async (outcome) => {
      const { layer, manifest } = await image();
      const hold = await uploads.hold('p', [manifest]);
      await later(1);
      uploads.missing('p', [layer]);
      await hold.release(outcome);
      await later(SPENT_KEPT_MS);
      expect(uploads.missing('p', [layer, manifest])).toEqual([manifest]);
    },
  );

  it('goes at once with a bad image, but not from under a reader', async () => {
    const { layer, manifest } = await image();
    const hold = await uploads.hold('p', [manifest]);
    await uploads.use('p', layer, async (path) => {
      await hold.release('bad');
      expect(files()).toHaveLength(1);
      expect(`${readFileSync(path)}`).toBe('layer');
    });
    expect(files()).toEqual([]);
  });
});
