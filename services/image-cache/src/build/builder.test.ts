import { OffshootError } from '@offshoot/contracts';
import { tarOf } from '@offshoot/test-images';
import { scratchDir } from '@offshoot/testing';
import { beforeEach, describe, expect, test } from 'vitest';
import { FakeCluster } from './fake-cluster';
import { MAX_LAYERS } from './recipe';

let cluster: FakeCluster;
beforeEach(async ({ onTestFinished }) => {
  cluster = await new FakeCluster(scratchDir(onTestFinished)).start();
  onTestFinished(() => cluster.stop());
});

const requests = (name): any[] =>
  cluster.calls.filter((c) => c.name === name).map((c) => c.request);
const failure = (code, message) => ({ code, message: expect.stringContaining(message) });

/** How many steps a build really ran. */
async function ran(...build: Parameters<FakeCluster['build']>) {
  const before = cluster.count('commit');
  await cluster.build(...build);
  return cluster.count('commit') - before;
}

describe('bases', () => {
  test('base starts as root in /, keeps its warm-up, and passes no ARG on', async () => {
    const image = await cluster.build('FROM base\nARG A=1\nENV B=$A\nRUN x', { vcpus: 2 });
    expect(requests('start')).toMatchObject([{ user: undefined, cwd: '/', env: { A: '1' } }]);
    expect(requests('open')).toMatchObject([
      { bootable: { shape: { vcpus: 2 }, diskBytes: 2 ** 33 } },
    ]);
    expect(image).toMatchObject({ warmUp: [['w']], diskBytes: 2 ** 33, start: null });
    expect(image.defaults).toEqual({ cwd: '/', env: { B: '1' } });
  });

  test('any other name is imported once, and keeps its user', async () => {
    const image = await cluster.build('FROM ubuntu AS a\nFROM ubuntu\nCOPY --from=a /none* /');
    expect([cluster.imports, image.defaults.user]).toEqual([['ubuntu'], 'app']);
    await expect(cluster.build('FROM typo')).rejects.toMatchObject(
      failure('not_found', 'line 1: no template is named "typo"'),
    );
  });

  test('one with ONBUILD triggers is refused at its FROM, and can still be copied from', async () => {
    cluster.base.config = { ...cluster.base.config, onBuild: ['RUN make'] };
    await expect(cluster.build('ARG A\nFROM base')).rejects.toMatchObject(
      failure('invalid_request', 'line 2: the base has ONBUILD triggers, such as "RUN make"'),
    );
    const image = await cluster.build('FROM scratch\nCOPY --from=base /none* /');
    expect(image.config.onBuild).toEqual([]);
  });

  test("only the template's own base must fit the disk", async () => {
    await expect(cluster.build('FROM base', { diskMib: 64 })).rejects.toThrow(/line 1: diskMib/);
    const image = await cluster.build('FROM scratch\nCOPY --from=base /none* /', { diskMib: 64 });
    expect(image.diskBytes).toBe(64 * 2 ** 20);
  });
});

describe('the cache', () => {
  const FILE = 'FROM base\nWORKDIR /w\nARG A\nRUN one\nRUN two';

  test('a cached build boots nothing and gives the same image', async () => {
    const first = await cluster.build(FILE);
    expect(await cluster.build(`${FILE}\n# edited`, { memoryMib: 1024 })).toEqual(first);
    expect([cluster.count('open'), cluster.count('close')]).toEqual([1, 1]);
  });

  test.each([
    ['a command', 1, FILE.replace('two', 'three')],
    ['an argument', 2, FILE, { args: { A: '1' } }],
    ['a variable', 1, FILE.replace('RUN two', 'ENV B=1\nRUN two')],
    ['the user', 1, FILE.replace('RUN two', 'USER u\nRUN two')],
    ['the folder', 3, FILE.replace('/w', '/x')],
    ['the disk', 3, FILE, { diskMib: 2048 }],
    ['the project', 3, FILE, {}, { project: 'other' }],
    ['a label', 0, FILE.replace('RUN two', 'LABEL a=b\nRUN two')],
  ])('changing %s runs %i steps', async (_what, count, text, more = {}, caller = {}) => {
    await cluster.build(FILE);
    expect(await ran(text, more, caller)).toBe(count);
  });

  test('noCache replaces the records, and a step whose record is gone runs again', async () => {
    const first = await cluster.build(FILE);
    const second = await cluster.build(FILE, { noCache: true });
    expect(second).not.toEqual(first);
    expect(await cluster.build(FILE)).toEqual(second);
    cluster.records.delete([...cluster.records.keys()].at(-1)!);
    expect(await ran(FILE)).toBe(1);
  });

  test('a template that it starts from is kept while it runs', async () => {
    await cluster.build('FROM base');
    expect(cluster.kept).toEqual(cluster.base.layers);
  });

  test("a COPY is keyed by its files' names, modes and bytes", async () => {
    const copy = (entries) =>
      ran('FROM base\nCOPY d /d', { context: cluster.upload(tarOf(entries)) });
    const [a, b] = [{ path: 'd/a', data: 'a' }, { path: 'd/b' }];
    expect(await copy([a, b])).toBe(1);
    expect(await copy([b, { ...a, uid: 5 }, { path: 'other' }])).toBe(0);
    for (const change of [{ data: 'x' }, { mode: 0o755 }, { path: 'd/c' }]) {
      expect(await copy([{ ...a, ...change }, b])).toBe(1);
    }
  });

  test('a COPY from a stage needs no boot again, and outlasts a change that spares its files', async () => {
    cluster.handlers.stat = () => 'file';
    cluster.packed = tarOf([{ path: 'file', data: 'program', uid: 5 }]);
    const text = 'FROM base AS a\nRUN make\nFROM scratch\nCOPY --from=a /out /bin/';
    const first = await cluster.build(text);
    expect(cluster.unpacked).toEqual(['/bin:out file 644 5 program']);
    await cluster.build(text);
    expect(cluster.count('open')).toBe(2);
    expect(await cluster.build(text.replace('make', 'make -j'))).toEqual(first);
    expect(cluster.count('open')).toBe(3);
  });

  test('twins share the work, and one takes over when the other is cancelled', async () => {
    const [first, second] = await Promise.all([cluster.build(FILE), cluster.build(FILE)]);
    expect([second, cluster.count('open')]).toEqual([first, 1]);

    const cancel = new AbortController();
    const { read } = cluster.handlers;
    let twin;
    cluster.handlers.read = () => {
      cluster.handlers.read = read;
      twin = cluster.build('FROM base\nRUN slow');
      setImmediate(() => cancel.abort(new OffshootError('cancelled', 'cancelled')));
      return new Promise(() => {});
    };
    const cancelled = cluster.build('FROM base\nRUN slow', {}, { signal: cancel.signal });
    await expect(cancelled).rejects.toMatchObject({ code: 'cancelled' });
    expect((await twin).layers).toHaveLength(2);
    expect([cluster.count('open'), cluster.count('close')]).toEqual([3, 3]);
  });
});

describe('failures', () => {
  test.each([
    [{ outcome: 'exited', exitCode: 2 }, 'exited with code 2'],
    [{ outcome: 'signalled', signal: 'SIGSEGV' }, 'was killed by SIGSEGV'],
    [{ outcome: 'timeout' }, 'timed out after 5 s'],
    [{ outcome: 'out_of_memory' }, 'ran out of memory'],
  ])('%j', async (exit, words) => {
    cluster.handlers.read = () => ({ ...cluster.output(`${'x'.repeat(9000)}the end\n`), exit });
    const error = await cluster.build('FROM base\nRUN a', { stepTimeoutMs: 5000 }).catch((e) => e);
    expect(error).toMatchObject(failure('build_failed', `line 2: the command ${words}.`));
    expect(error.message).toMatch(/\nx{1992}the end$/);
    expect([cluster.records.size, cluster.count('close')]).toEqual([0, 1]);
  });

  test.each(['open', 'read', 'commit'])(
    "a node's failure in %s is not the step's",
    async (call) => {
      cluster.handlers[call] = () => Promise.reject(new OffshootError('unavailable', 'node gone'));
      const expected = { code: 'unavailable', retryable: true, message: 'line 2: node gone' };
      await expect(cluster.build('FROM base\nRUN a')).rejects.toMatchObject(expected);
      expect([cluster.records.size, cluster.count('close')]).toEqual([0, 1]);
    },
  );

  test('a copy that hangs times out', async () => {
    cluster.handlers.stat = () => new Promise(() => {});
    await expect(
      cluster.build('FROM base\nCOPY <<E /e\nE', { stepTimeoutMs: 1 }),
    ).rejects.toMatchObject(failure('build_failed', 'line 2: the step timed out'));
  });

  test.each([
    ['COPY a /', 'line 3: the build has no context'],
    ['WORKDIR ${A:?}', 'line 3: A has no value'],
    ['RUN b\n'.repeat(MAX_LAYERS), `line ${MAX_LAYERS + 1}: a stage has at most`],
  ])('fault %# is found before any step runs', async (rest, message) => {
    await expect(cluster.build(`FROM base\nRUN a\n${rest}`)).rejects.toThrow(message);
    expect(cluster.count('open')).toBe(0);
  });

  test('a full node makes a build give up its idle guests', async () => {
    cluster.handlers.open = () => {
      if (cluster.count('open') - cluster.count('close') > 1)
        throw new OffshootError('no_capacity', '');
    };
    expect(await ran('FROM base AS a\nRUN a\nFROM scratch\nRUN b\nCOPY --from=a /none* /')).toBe(2);
    expect(cluster.count('close')).toBe(cluster.count('open'));
  });
});
