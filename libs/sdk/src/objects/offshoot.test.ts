import { describe, expect, it, vi } from 'vitest';
import { api, OffshootError } from '@offshoot/contracts';
import { fakeSandbox } from '@offshoot/testing';
import { Offshoot } from '../index';

/** A client whose calls `answer` answers. */
function fakeClient(answer: (name: string, request: any) => unknown = () => ({})) {
  const call = vi.fn(async (name, request) => answer(name, request));
  const client = { call, close: vi.fn(async () => {}) };
  const names = () => call.mock.calls.map(([name]) => name);
  return { offshoot: Offshoot.from(client as never), client, call, names };
}

const operations = Object.entries(api);

describe('an operation of the contracts', () => {
  it.each(operations)('%s is a method, and takes a signal', async (name, { request }) => {
    const { offshoot, call } = fakeClient(() => ({ ...fakeSandbox(), members: [] }));
    const [resource, verb] = name.split('.');
    await offshoot[resource][verb]({
      traceparent: 'parent',
      idempotencyKey: 'key',
      signal: AbortSignal.any([]),
      a: 1,
    });
    const options = { traceparent: 'parent', idempotencyKey: 'key' };
    // This one has a field of the option's name. A command's `kill` takes both.
    const collides = name === 'command.signal';
    const signal = { signal: expect.any(AbortSignal) };
    expect(call.mock.calls).toEqual([
      [name, { a: 1, ...(collides && signal) }, { ...options, ...(!collides && signal) }],
    ]);
    expect('signal' in request.shape).toBe(collides);
  });

  it('is on the handle of the sandbox or the command that it names', async () => {
    const { offshoot, call } = fakeClient(() => fakeSandbox());
    const sandbox = offshoot.sandbox.attach('s');
    const byHand = ['sandbox.exec', 'sandbox.fork', 'watch.start', 'watch.read', 'watch.stop'];
    for (const [name, { owner, request }] of operations) {
      const [resource, verb] = name.split('.');
      const isOfSandbox = owner === 'vm-host' || ['sandbox', 'port'].includes(resource);
      if (!isOfSandbox || !('id' in request.shape) || byHand.includes(name)) continue;
      await (resource === 'sandbox' ? sandbox : sandbox[resource])[verb]();
      expect(call).toHaveBeenLastCalledWith(name, { id: 's' }, expect.anything());
    }
    await sandbox.attach('c').resize({ cols: 1, rows: 2 });
    expect(call.mock.lastCall[1]).toEqual({ id: 's', commandId: 'c', cols: 1, rows: 2 });
    await expect(sandbox.pause({ id: 'other' } as never)).rejects.toThrow('"id" cannot be given');
    await expect(offshoot.sandbox.get('s' as never)).rejects.toThrow('takes an object');
  });

  it('has one list or text, and a cursor, in its result if, and only if, it takes `after`', () => {
    for (const [name, { request, result }] of operations) {
      const lists = Object.values(result.shape).filter((field) => field.type === 'array');
      const hasCursor = result.shape.next?.safeParse(null).success ?? false;
      expect([name, hasCursor]).toEqual([name, 'after' in request.shape]);
      if (hasCursor) expect(lists, name).toHaveLength('text' in result.shape ? 0 : 1);
    }
  });
});

it('asks for a page only when the one before is used up', async () => {
  const pages = {
    first: { volumes: [1, 2], next: 'b' },
    b: { volumes: [], next: 'c' },
    c: { volumes: [3], next: null },
  };
  const { offshoot, call } = fakeClient((_, { after = 'first' }) => pages[after]);
  expect(await offshoot.volume.list()).toBe(pages.first);
  call.mockClear();
  const seen = [];
  for await (const item of offshoot.volume.list({ limit: 2 }))
    seen.push([item, call.mock.calls.length]);
  expect(seen).toEqual([
    [1, 1],
    [2, 1],
    [3, 3],
  ]);
  expect(call.mock.lastCall[1]).toEqual({ limit: 2, after: 'c' });
});

describe('a sandbox', () => {
  it('keeps the newest record that it has seen', async () => {
    const records = [fakeSandbox({ sequence: 5, state: 'paused' }), fakeSandbox({ sequence: 4 })];
    const sandbox = fakeClient(() => records.shift()).offshoot.sandbox.attach('sandbox');
    expect(() => sandbox.info).toThrow('call get() first');
    await sandbox.pause();
    await sandbox.get();
    expect(sandbox.info.state).toBe('paused');
  });

  it('is deleted at the end of its scope, before the client closes, even if it is gone', async () => {
    const { offshoot, client, names } = fakeClient((name) => {
      expect(client.close).not.toHaveBeenCalled();
      if (name === 'sandbox.delete') throw new OffshootError('not_found', 'gone');
      return fakeSandbox();
    });
    {
      await using scoped = offshoot;
      await using sandbox = await scoped.sandbox.create({ template: 'base' });
      expect(sandbox.id).toBe('sandbox');
    }
    expect(names()).toEqual(['sandbox.create', 'sandbox.delete']);
    expect(client.close).toHaveBeenCalledOnce();
  });

  it('throws for a lost sandbox, which is no result of the command', async () => {
    const { offshoot } = fakeClient(() => ({ outcome: 'sandbox_lost', cause: 'its node died' }));
    await expect(offshoot.sandbox.attach('s').exec('true')).rejects.toMatchObject({
      code: 'sandbox_lost',
      message: 's was lost: its node died',
    });
  });

  it('deletes every fork though one refuses, and says so', async () => {
    const { offshoot, names } = fakeClient((name, { id }) => {
      if (id === 'a') throw new OffshootError('unavailable', 'away');
      return name === 'sandbox.fork'
        ? { sandboxes: ['a', 'b'].map((id) => fakeSandbox({ id })) }
        : {};
    });
    const forks = await offshoot.sandbox.attach('s').fork({ count: 2 });
    await expect(forks[Symbol.asyncDispose]()).rejects.toThrow('away');
    expect(names()).toEqual(['sandbox.fork', 'sandbox.delete', 'sandbox.delete']);
  });
});

it.each([
  ['create', (offshoot, signal) => offshoot.sandbox.create({ signal }), 'sandbox.delete'],
  ['fork', (offshoot, signal) => offshoot.sandbox.attach('s').fork({ signal }), 'sandbox.delete'],
  [
    'spawn',
    (offshoot, signal) => offshoot.sandbox.attach('s').spawn('a', { signal }),
    'command.signal',
  ],
  [
    'watch',
    (offshoot, signal) => offshoot.sandbox.attach('s').watch('a', { signal }),
    'watch.stop',
  ],
])('undoes what an aborted %s still makes, before it closes', async (_, make, undo) => {
  let finish;
  const made = new Promise((resolve) => (finish = resolve));
  const { offshoot, names } = fakeClient(() => made);
  const stop = new AbortController();
  const making = make(offshoot, stop.signal);
  stop.abort(new Error('enough'));
  await expect(making).rejects.toThrow('enough');
  const closing = offshoot.close();
  finish({ ...fakeSandbox(), sandboxes: [fakeSandbox()] });
  await closing;
  expect(names().slice(1)).toEqual([undo]);
});

it('stops a watch at an abort, though nothing reads it, and fails a later reader', async () => {
  const { offshoot, client, names } = fakeClient();
  const stop = new AbortController();
  const watch = await offshoot.sandbox.attach('s').watch('a', { signal: stop.signal });
  stop.abort(new Error('enough'));
  expect(names()).toEqual(['watch.start', 'watch.stop']);
  client.call.mockImplementation(async (_, __, { signal }) => signal.throwIfAborted());
  await expect(watch[Symbol.asyncIterator]().next()).rejects.toThrow('enough');
});

it('writes again what a command did not take', async () => {
  const { offshoot, call } = fakeClient(() => ({ acceptedBytes: 2 }));
  await offshoot.sandbox.attach('s').attach('c').write('abcde');
  expect(call.mock.calls.map(([, { data }]) => atob(data))).toEqual(['abcde', 'cde', 'e']);
});
