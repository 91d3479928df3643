import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { blockdBinary } from '@offshoot/assets';
import { flattenLayers } from '@offshoot/block-client';
import { blobKey, OffshootError } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { digestOf, tarOf, type Entry } from '@offshoot/test-images';
import { scratchDir, waitFor } from '@offshoot/testing';
import { execFileSync } from 'node:child_process';
import { pino } from 'pino';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Blobs } from '../blobs';
import { LayerCache } from '../layer-cache';
import { unwatched } from '../progress';
import { Turns } from '../turns';
import { Converter, type LayerSource } from './converter';

const DISK = 16 * 2 ** 20;
const LIFETIME_MS = 3600_000;
const log = pino({ level: 'silent' });
const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };

const filesUnder = (dir: string) =>
  readdirSync(dir, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile() && entry.name !== 'blockd.lock')
    .map((entry) => join(entry.parentPath, entry.name));

async function start(concurrency?: number, starvedMs = 3_600_000) {
  const home = scratchDir(onTestFinished);
  const [dir, storeDir] = [join(home, 'convert'), join(home, 'store')];
  mkdirSync(storeDir);
  mkdirSync(dir);
  writeFileSync(join(dir, 'left-by-a-crash'), '');
  const store = openObjectStore(pathToFileURL(storeDir).href);
  const none = async () => null;
  const [retain, keep] = [vi.fn(async () => undefined), vi.fn(async () => undefined)];
  const suspects = new Set<string>();
  const blobs = await Blobs.open({
    store,
    dir: home,
    maxBytes: 2 ** 26,
    external: none,
    spare: none,
    retain,
    suspects,
    log,
  });
  const cache = new LayerCache('conversions', { store, blobs, lifetimeMs: LIFETIME_MS, log });
  const options = {
    cache,
    turns: new Turns(),
    blobs,
    dir,
    blockdBinary: blockdBinary(),
    log,
    concurrency,
    starvedMs,
  };
  const converter = await Converter.open(options);
  onTestFinished(() => converter.close().then(() => blobs.close()));
  const processes = () =>
    readdirSync('/proc').flatMap((pid) => {
      try {
        const argv = readFileSync(`/proc/${pid}/cmdline`, 'utf8');
        return argv.includes(dir) ? [{ pid: Number(pid), isBlockd: argv.includes('serve') }] : [];
      } catch {
        return []; // Not a process, or one that has ended.
      }
    });
  return {
    converter,
    store,
    cache,
    retain,
    keep,
    suspects,
    processes,
    stored: () => filesUnder(storeDir),
    leftovers: () => [...filesUnder(dir), ...processes().filter(({ isBlockd }) => !isBlockd)],
    convert: (layers, progress = {}, project = 'p', diskBytes = DISK) =>
      converter.convert(project, layers, diskBytes, { ...unwatched, keep, ...progress }),
    async cat(stack, path: string) {
      const raw = join(scratchDir(onTestFinished), 'raw');
      const layers = stack.map(({ digest }) => join(storeDir, blobKey(digest)));
      await flattenLayers(blockdBinary(), layers, raw);
      execFileSync('e2fsck', ['-fn', raw], { env, stdio: 'pipe' });
      return `${execFileSync('debugfs', ['-R', `cat ${path}`, raw], { env, stdio: 'pipe' })}`;
    },
  };
}

/** A layer that writes `name`. `last` runs once all its bytes are out, where a digest is checked. */
function layer(name: string, last = async () => {}, entries: Entry[] = []) {
  const tar = tarOf([{ path: name, data: name }, ...entries]);
  const open = vi.fn<LayerSource['open']>(async function* () {
    yield tar;
    await last();
  });
  return { diffId: digestOf(tar), label: `layer ${name}`, sizeBytes: tar.length, open };
}
const forever = () => new Promise<void>(() => {});
const wrongDigest = () => Promise.reject(new OffshootError('invalid_image', 'wrong digest'));
const opened = (source) => waitFor(() => source.open.mock.calls.length > 0);

test('images share the layers of their common chain, which is never opened again', async () => {
  const rig = await start();
  const first = await rig.convert([layer('a'), layer('b')]);
  const sources = [layer('a'), layer('c'), layer('b')];
  const states = new Map();
  const task = ({ label, state }) => states.set(label, state);
  const second = await rig.convert(sources, { task });
  expect(second[0]).toEqual(first[0]);
  expect(sources.map(({ open }) => open.mock.calls.length)).toEqual([0, 1, 1]);
  expect([...states.values()]).toEqual(['cached', 'done', 'done']);
  expect(await rig.cat(second, 'a')).toBe('a');
  expect(await rig.convert(sources)).toEqual(second);
  expect(sources[2].open).toHaveBeenCalledOnce();
  expect(rig.leftovers()).toEqual([]);
});

test('another project or size of disk converts anew, and equal input gives equal blobs', async () => {
  const rig = await start();
  const sources = [layer('a'), layer('b')];
  const stack = await rig.convert(sources);
  expect(await rig.convert(sources, {}, 'other')).toEqual(stack);
  expect(await rig.convert(sources, {}, 'p', 2 * DISK)).not.toEqual(stack);
  expect(sources[0].open).toHaveBeenCalledTimes(3);
});

test('no layers make an empty filesystem', async () => {
  const rig = await start();
  const stack = await rig.convert([]);
  expect(stack).toHaveLength(1);
  expect(await rig.cat(stack, 'a')).toBe('');
});

test('127 layers stack up, and 256 are refused', async () => {
  const rig = await start();
  const sources = Array.from({ length: 256 }, (_, index) => layer(`${index}`));
  await expect(rig.convert(sources)).rejects.toThrow(/256 layers/);
  const stack = await rig.convert(sources.slice(0, 127));
  expect(stack).toHaveLength(127);
  expect(await rig.cat(stack, '64')).toBe('64');
});

test('a damaged record, or one whose blob is gone, is converted again', async () => {
  const rig = await start();
  const source = layer('a');
  const stack = await rig.convert([source]);
  writeFileSync(
    rig.stored().find((path) => path.includes('conversions'))!,
    '{',
  );
  await rig.convert([source]);
  await rig.store.delete(blobKey(stack[0].digest));
  expect(await rig.cat(await rig.convert([source]), 'a')).toBe('a');
  expect(source.open).toHaveBeenCalledTimes(3);
});

test("an earlier release's record is used, and moved to where a sweep finds it", async () => {
  const rig = await start();
  const source = layer('a');
  const stack = await rig.convert([source]);
  const [key] = await rig.store.list('conversions/v2');
  const folder = `conversions/v1/${digestOf(Buffer.from('p')).slice('sha256:'.length)}/${DISK}`;
  await rig.store.put(`${folder}/${source.diffId.replace(':', '-')}`, await rig.store.get(key));
  await rig.store.delete(key);
  expect(await rig.convert([source])).toEqual(stack);
  expect(source.open).toHaveBeenCalledOnce();
  expect([await rig.store.list(folder), await rig.store.list('conversions/v2')]).toEqual([
    [],
    [key],
  ]);
});

test('a layer that a reader found damaged is checked, and replaced only if it is', async () => {
  const rig = await start();
  const sources = [layer('a'), layer('b')];
  const stack = await rig.convert(sources);
  await rig.store.put(blobKey(stack[1].digest), Buffer.alloc(stack[1].sizeBytes));
  for (const { digest } of stack) rig.suspects.add(digest);
  expect(await rig.convert(sources)).toEqual(stack);
  expect(await rig.cat(stack, 'b')).toBe('b');
  expect([sources.map(({ open }) => open.mock.calls.length), rig.suspects.size]).toEqual([
    [1, 2],
    0,
  ]);
});

test('each use retains the layers for a lifetime, and a record goes once they have', async () => {
  const rig = await start();
  const stack = await rig.convert([layer('a'), layer('b')]);
  const digests = stack.map(({ digest }) => digest);
  expect(rig.retain).toHaveBeenLastCalledWith(digests, LIFETIME_MS);
  vi.clearAllMocks();
  await rig.convert([layer('a'), layer('b')]);
  expect([rig.retain.mock.calls, rig.keep.mock.calls]).toEqual([
    [[digests, LIFETIME_MS]],
    [[stack]],
  ]);

  await rig.store.delete(blobKey(digests[1]));
  vi.useFakeTimers({ toFake: ['Date'], now: Date.now() + 2 * LIFETIME_MS });
  await rig.cache.sweep(unwatched.signal).finally(() => vi.useRealTimers());
  expect(await rig.store.list('conversions/v2')).toHaveLength(1);
  expect(rig.retain).toHaveBeenCalledOnce();
});

test('concurrent requests convert each layer once, even with one slot', async () => {
  const rig = await start(1);
  const [a, b, c] = [layer('a'), layer('b'), layer('c')];
  const stacks = await Promise.all([[a, b], [a, b], [a, c], [a]].map((all) => rig.convert(all)));
  expect(stacks[1]).toEqual(stacks[0]);
  expect([a, b, c].map(({ open }) => open.mock.calls.length)).toEqual([1, 1, 1]);
});

test('a layer that waits for its bytes lets another convert, and then goes on', async () => {
  const rig = await start(1, 1);
  let arrive;
  const slow = layer('a', () => new Promise<void>((resolve) => (arrive = resolve)));
  const starved = rig.convert([slow]);
  await waitFor(() => arrive !== undefined);
  expect(await rig.convert([layer('b')], {}, 'other')).toHaveLength(1);
  arrive();
  expect(await rig.cat(await starved, 'a')).toBe('a');
});

test('a request waits for a slot, and may be cancelled there', async () => {
  const rig = await start(1);
  const [holder, waiter] = [new AbortController(), new AbortController()];
  const [slow, queued] = [layer('a', forever), layer('b')];
  const holding = rig.convert([slow], { signal: holder.signal });
  await opened(slow);
  const task = vi.fn();
  const waiting = rig.convert([queued], { signal: waiter.signal, task });
  await waitFor(() => task.mock.calls.length > 0);
  const last = rig.convert([layer('c')]);
  waiter.abort();
  await expect(waiting).rejects.toMatchObject({ code: 'cancelled' });
  expect(queued.open).not.toHaveBeenCalled();
  holder.abort();
  await expect(holding).rejects.toMatchObject({ code: 'cancelled' });
  expect(await last).toHaveLength(1);
});

test.each(['cancelled', 'invalid_image'])('a request outlives another that is %s', async (code) => {
  const rig = await start();
  const cancel = new AbortController();
  let fail;
  const failing = new Promise<void>((resolve) => (fail = resolve));
  const bad = layer('a', () => failing.then(wrongDigest));
  const first = rig.convert([bad], { signal: cancel.signal });
  await opened(bad);
  const second = rig.convert([layer('a')]);
  if (code === 'cancelled') cancel.abort();
  else fail();
  await expect(first).rejects.toMatchObject({ code });
  expect(bad.open.mock.calls[0][0].aborted).toBe(true);
  expect(await rig.cat(await second, 'a')).toBe('a');
});

test('a layer that fails leaves nothing, and the one below it stays', async () => {
  const rig = await start();
  await expect(rig.convert([layer('a'), layer('b', wrongDigest)])).rejects.toThrow(
    'layer b: wrong digest',
  );
  await expect(rig.convert([layer('a'), layer('../b')])).rejects.toThrow(/escapes/);
  expect(rig.stored()).toHaveLength(2);
  expect(rig.leftovers()).toEqual([]);
});

test('a full store stops the layers above, and records nothing', async () => {
  const rig = await start();
  vi.spyOn(rig.store, 'putFile').mockRejectedValueOnce(new OffshootError('no_space', 'full'));
  await expect(rig.convert([layer('a'), layer('b', forever)])).rejects.toMatchObject({
    code: 'no_space',
  });
  expect([rig.stored(), rig.leftovers()]).toEqual([[], []]);
});

test('a store or a snapshot-store that is away is waited for', async () => {
  const rig = await start();
  const away = new OffshootError('unavailable', 'away');
  for (const method of ['get', 'putFile', 'put'])
    vi.spyOn(rig.store, method).mockRejectedValueOnce(away);
  rig.retain.mockRejectedValueOnce(away);
  expect(await rig.cat(await rig.convert([layer('a')]), 'a')).toBe('a');
});

test('blockd starts when it is needed, and again if it dies; closing ends all', async () => {
  const rig = await start();
  expect([rig.processes(), rig.leftovers()]).toEqual([[], []]);
  await rig.convert([layer('a')]);
  const killBlockd = async () =>
    void process.kill(rig.processes().find(({ isBlockd }) => isBlockd)!.pid, 'SIGKILL');
  expect(await rig.cat(await rig.convert([layer('a'), layer('b', killBlockd)]), 'b')).toBe('b');

  const slow = layer('c', forever);
  const cutShort = expect(rig.convert([slow])).rejects.toMatchObject({ code: 'unavailable' });
  await opened(slow);
  await rig.converter.close();
  await cutShort;
  expect([rig.processes(), rig.leftovers()]).toEqual([[], []]);
});
