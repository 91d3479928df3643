import { randomBytes } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { imageCacheCalls } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { digestOf } from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it, vi } from 'vitest';
import { useTestReplicas } from '../test-replicas';
import { KEPT_MS, MIN_CHARGE_BYTES, SPENT_KEPT_MS } from './ledger';
import { MAX_SILENCE_MS, Uploads } from './uploads';

const LIMIT = 4 * 2 ** 20;
const servers = useTestReplicas({ beforeAll, afterAll, afterEach });
let home, dir, store, uploads;

async function replica(id) {
  const parts = await servers.join(id);
  const stopped = new AbortController().signal;
  const opened = await Uploads.open({
    ...parts,
    store,
    stopped,
    dir: join(home, id),
    maxProjectBytes: LIMIT,
  });
  parts.bus.serve(
    imageCacheCalls.writeUpload,
    ({ project, piece }) => opened.writeHere(project, piece),
    id,
  );
  await parts.bus.nats.flush();
  return Object.assign(opened, { kill: parts.kill });
}

beforeEach(async ({ onTestFinished }) => {
  vi.useFakeTimers({ toFake: ['Date'] });
  home = scratchDir(onTestFinished);
  dir = join(home, 'a');
  store = openObjectStore(pathToFileURL(join(home, 'store')).href);
  uploads = await replica('a');
});
afterEach(() => vi.useRealTimers());

const files = () => ['copies', 'arriving'].flatMap((name) => readdirSync(join(dir, name)));
const send = async (data, project = 'p') =>
  (await uploads.receive(project, digestOf(data), [data])).digest;
const read = (digest, project = 'p') =>
  uploads.use(project, digest, async (path) => readFileSync(path));
const write = (data, from, to, digest = digestOf(data), through = uploads) =>
  through.write('p', {
    digest,
    sizeBytes: data.length,
    offset: from,
    data: data.toString('base64', from, to),
  });
const later = (ms) => {
  vi.setSystemTime(Date.now() + ms);
  return uploads.sweep();
};

it('takes over the uploads that an earlier release kept in its folder, unless they are damaged', async () => {
  const [sound, damaged] = [randomBytes(1000), randomBytes(1000)];
  const older = join(home, 'b', 'v1');
  mkdirSync(older, { recursive: true });
  writeFileSync(join(older, digestOf(sound).replace('sha256:', 'p.')), sound);
  writeFileSync(join(older, digestOf(damaged).replace('sha256:', 'p.')), 'other bytes');
  const upgraded = await replica('b');
  expect(await upgraded.missing('p', [sound, damaged].map(digestOf))).toEqual([digestOf(damaged)]);
  expect([await read(digestOf(sound)), existsSync(older)]).toEqual([sound, false]);
});

describe('arriving', () => {
  it('takes pieces that repeat and overlap, and refuses a gap', async () => {
    const data = randomBytes(1000);
    expect(await write(data, 0, 400)).toMatchObject({ receivedBytes: 400, complete: false });
    expect(await write(data, 0, 100)).toMatchObject({ receivedBytes: 400 });
    await expect(write(data, 500, 600)).rejects.toMatchObject({ code: 'wrong_state' });
    expect(await uploads.missing('p', [digestOf(data)])).toHaveLength(1);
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
    await uploads.kill();
    uploads = await replica('a');
    expect(`${await read(digest)}`).toBe('whole');
    expect(files()).toHaveLength(1);
  });

  it("shows a project nothing of another's", async () => {
    const digest = await send(Buffer.from('secret'));
    expect(await uploads.missing('q', [digest])).toEqual([digest]);
    await expect(read(digest, 'q')).rejects.toMatchObject({ code: 'not_found' });
    await (await uploads.hold('q', 'job', [digest])).release('bad');
    expect(await uploads.missing('p', [digest])).toEqual([]);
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
    await (await uploads.hold('p', 'job', [used])).release('used');
    await send(Buffer.from('new'));
    expect(await uploads.missing('p', [used])).toEqual([used]);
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
    await uploads.missing('p', [layer]);
    await later(KEPT_MS - 1);
    expect(files()).toHaveLength(1);
    await later(1);
    expect(files()).toEqual([]);
  });

  it('stays, with what its manifest names, while a job holds it, and briefly after', async () => {
    const hold = await uploads.hold('p', 'job', [(await image()).manifest]);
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
      const hold = await uploads.hold('p', 'job', [manifest]);
      await later(1);
      await uploads.missing('p', [layer]);
      await hold.release(outcome);
      await later(SPENT_KEPT_MS);
      expect(await uploads.missing('p', [layer, manifest])).toEqual([manifest]);
    },
  );

  it('goes at once with a bad image, but not from under a reader', async () => {
    const { layer, manifest } = await image();
    const hold = await uploads.hold('p', 'job', [manifest]);
    await uploads.use('p', layer, async (path) => {
      await hold.release('bad');
      expect(files()).toHaveLength(1);
      expect(`${readFileSync(path)}`).toBe('layer');
    });
    expect(files()).toEqual([]);
  });
});

describe('replicas', () => {
  const readOn = (replica, digest) => replica.use('p', digest, async (path) => readFileSync(path));

  it('take the pieces of one upload in turn, and either can use it when the other is dead', async () => {
    const [other, data] = [await replica('b'), randomBytes(900)];
    for (const [n, through] of [uploads, other, other].entries()) {
      const upload = await write(data, 300 * n, 300 * (n + 1), undefined, through);
      expect(upload).toMatchObject({ receivedBytes: 300 * (n + 1), complete: n === 2 });
    }
    await uploads.kill();
    expect(await other.missing('p', [digestOf(data)])).toEqual([]);
    expect(await readOn(other, digestOf(data))).toEqual(data);
  });

  it("have an upload begun again whose pieces died with a replica, and free that one's room", async () => {
    const [other, data] = [await replica('b'), randomBytes(LIMIT)];
    await write(data, 0, 100);
    await uploads.kill();
    await expect(write(data, 100, 200, undefined, other)).rejects.toMatchObject({
      code: 'wrong_state',
    });
    expect(await write(data, 0, LIMIT, undefined, other)).toMatchObject({ complete: true });
  });

  it("keep a project's bound together", async () => {
    const replicas = [uploads, await replica('b')];
    const outcomes = await Promise.allSettled(
      [0, 1, 0, 1, 0, 1].map((n) => {
        const data = randomBytes(LIMIT / 2);
        return replicas[n].receive('p', digestOf(data), [data], data.length);
      }),
    );
    expect(outcomes.map(({ reason }) => reason?.code ?? 'ok').sort()).toEqual([
      ...Array(4).fill('limit_exceeded'),
      'ok',
      'ok',
    ]);
  });

  it("leave alone what another's job holds, and in the end keep no copy and no object", async () => {
    const [other, digest] = [await replica('b'), await send(Buffer.from('held'))];
    const hold = await other.hold('p', 'job', [digest]);
    vi.setSystemTime(Date.now() + 2 * KEPT_MS);
    await other.sweep();
    await uploads.sweep();
    expect(await store.list('uploads/v1')).toHaveLength(1);
    await hold.release('bad');
    await uploads.sweep();
    expect([files(), readdirSync(join(home, 'b/copies')), await store.list('uploads/v1')]).toEqual([
      [],
      [],
      [],
    ]);
  });

  it('ask again for an upload that the store has damaged, and remove an object with no entry', async () => {
    const [other, digest] = [await replica('b'), await send(Buffer.from('good'))];
    await store.put((await store.list('uploads/v1'))[0], Buffer.from('evil'));
    await expect(readOn(other, digest)).rejects.toMatchObject({ code: 'corrupt' });
    expect(await uploads.missing('p', [digest])).toEqual([digest]);

    await send(Buffer.from('good'));
    await store.put(`uploads/v1/p.${digest.slice(7)}.orphan`, Buffer.from('good'));
    vi.setSystemTime(Date.now() + 24 * KEPT_MS);
    await other.removeOrphans();
    expect(await store.list('uploads/v1')).toHaveLength(1);
    expect(`${await readOn(other, digest)}`).toBe('good');
  });
});
