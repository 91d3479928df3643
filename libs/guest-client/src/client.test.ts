import fc from 'fast-check';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { FakeAgent } from './fake-agent';
import { encodeFrame } from './frame';
import { GuestClient, GuestError } from './index';

const GREETING = { protocol: 1, bootId: 'b' };
const READ = { path: '/a', offset: 0, length: 4 };
const pass = (ms = 0) => vi.advanceTimersByTimeAsync(ms);

let agent: FakeAgent;
let client: GuestClient;
const ops = () => agent.requests.map(({ op }) => op);

/** A call whose outcome, result or error, shows in `value` once there is one. */
function call(op, params = {}, options = {}) {
  const outcome: { value?: any } = {};
  const keep = (value) => (outcome.value = value);
  client.call(op, params, options).then(keep, keep);
  return outcome;
}

async function outcomeOf(op, params, body, payload?: Buffer) {
  const outcome = call(op, params);
  await pass();
  agent.stream.push(agent.wire(agent.requests.at(-1)!, body, payload));
  await pass();
  return outcome.value;
}

beforeEach(() => {
  vi.useFakeTimers();
  agent = new FakeAgent();
  client = new GuestClient(agent.connect);
});
afterEach(() => void vi.useRealTimers());

describe('a client of a fake agent', () => {
  it('matches replies in any order, and ignores those of another session', async () => {
    const [first, second] = [call('file.read', READ), call('ping')];
    await pass();
    const [read, ping] = agent.requests;
    agent.answer({ ...read, session: 'earlier' }, { sizeBytes: 9, eof: true });
    agent.stream.push(agent.wire(ping, { error: { code: 'no_space', message: 'full' } }));
    agent.answer(read, { sizeBytes: 2, eof: true }, Buffer.from('hi'));
    await pass();
    expect(first.value).toEqual({ sizeBytes: 2, eof: true, payload: Buffer.from('hi') });
    expect(second.value).toEqual(new GuestError('no_space', 'full'));
  });

  it('resends the same request and key after a cut anywhere in the reply', async () => {
    const outcome = call('file.remove', { path: '/a', recursive: false });
    await pass();
    const [first] = agent.requests;
    const wire = agent.wire(first, { result: {} });
    for (let cut = 1; cut < wire.length; cut++) {
      agent.stream.push(wire.subarray(0, cut));
      agent.stream.push(null);
      await pass(200);
      agent.stream.push(wire.subarray(cut));
    }
    expect(first.key).toBeTruthy();
    expect(agent.requests).toEqual(Array(wire.length).fill(first));
    expect(outcome.value).toBeUndefined();
    agent.stream.push(wire);
    await pass();
    expect(outcome.value).toEqual({ payload: Buffer.alloc(0) });
  });

  it('stamps hello at each sending', async () => {
    vi.setSystemTime(1000);
    call('hello');
    await pass(5000);
    client.reconnect();
    await pass(1);
    expect(agent.requests.map(({ params }) => params.timeNs)).toEqual(['1000000000', '6001000000']);
  });

  it('retries a failing connection until the deadline, which counts waitMs', async () => {
    const cause = new Error('no socket');
    const connect = vi.fn().mockRejectedValue(cause);
    client = new GuestClient(connect);
    const outcome = call('watch.read', { id: 'w', offset: 0, waitMs: 5000 });
    await pass(64_999);
    expect(outcome.value).toBeUndefined();
    await pass(1000);
    expect(outcome.value).toMatchObject({ code: 'unresponsive', cause });
    expect(connect.mock.calls.length).toBeLessThan(400);
    expect(vi.getTimerCount()).toBe(0);
  });

  it('holds requests and deadlines while suspended, except hello and freeze', async () => {
    const early = call('ping', {}, { deadlineMs: 1000 });
    await pass(600);
    client.suspend();
    call('shell.list');
    const freeze = call('freeze', {}, { deadlineMs: 1000 });
    await pass(100_000);
    expect([freeze.value.code, early.value]).toEqual(['unresponsive', undefined]);
    client.reconnect();
    const hello = call('hello');
    await pass(10);
    agent.answer(agent.requests.at(-1)!, GREETING);
    await pass();
    expect(hello.value).toMatchObject(GREETING);

    client.resume();
    await pass(399);
    expect(ops()).toEqual(['ping', 'freeze', 'hello', 'ping', 'shell.list']);
    expect(early.value).toBeUndefined();
    await pass(1);
    expect(early.value.code).toBe('unresponsive');
  });

  it('holds even hello while halted, and then starts every deadline anew', async () => {
    const early = call('ping', {}, { deadlineMs: 1000 });
    await pass(900);
    client.halt();
    const hello = call('hello', {}, { deadlineMs: 1000 });
    client.resume();
    await pass(100_000);
    expect(ops()).toEqual(['ping']);
    client.thaw();
    await pass(999);
    expect([ops(), early.value, hello.value]).toEqual([['ping', 'hello'], undefined, undefined]);
    await pass(1);
    expect([early.value.code, hello.value.code]).toEqual(['unresponsive', 'unresponsive']);
  });

  it('rejects pending and later calls once closed, even while connecting', async () => {
    const pending = call('ping');
    client.close('the VMM died');
    const later = call('ping');
    await pass();
    for (const { value } of [pending, later]) {
      expect(value).toMatchObject({ code: 'closed', message: 'the VMM died' });
    }
    expect([agent.stream.destroyed, vi.getTimerCount()]).toEqual([true, 0]);
  });

  it('honours back-pressure, which hello passes', async () => {
    agent.stalled = true;
    const payload = Buffer.alloc(100_000);
    for (let n = 0; n < 3; n++) call('file.write', { path: '/a' }, { payload });
    await pass();
    call('hello');
    expect(agent.stream.writableLength).toBeLessThan(2 * payload.length);
    agent.unstall();
    await pass();
    expect(ops()).toEqual(['file.write', 'hello', 'file.write', 'file.write']);
  });

  it('bounds what is in flight and what waits', async () => {
    const payload = Buffer.alloc(2 ** 20);
    for (let n = 0; n < 9; n++) call('file.write', { path: '/a' }, { payload });
    const pings = Array.from({ length: 4096 }, () => call('ping'));
    await pass();
    expect(ops()).toEqual([...Array(8).fill('file.write'), ...Array(1016).fill('ping')]);
    expect(pings.filter(({ value }) => value?.code === 'limit_exceeded')).toHaveLength(9);
    agent.answer(agent.requests[0], {});
    await pass();
    expect(ops().slice(1024)).toEqual(['file.write']);
  });

  it('refuses bad calls without sending them', async () => {
    const unknown = call('ping', { colour: 'red' });
    const large = call('file.write', { path: '/a' }, { payload: Buffer.alloc(2 ** 20 + 1) });
    await pass();
    expect(unknown.value.message).toContain('colour');
    expect([unknown.value.code, large.value.code]).toEqual(['invalid_argument', 'limit_exceeded']);
    expect(agent.connections).toBe(0);
  });
});

describe('a client of a hostile fake agent', () => {
  const span = (length, total = length) => ({ offset: 0, length, total });
  const output = (stdout) => ({ result: { pid: 1, stdout, stderr: span(0), exit: null } });
  const START = { id: 'c', argv: ['x'], stdin: 'closed', maxBytes: 4 };

  it.each([
    ['no result', 'ping', {}, {}, ''],
    ['a payload nobody asked for', 'ping', {}, { result: {} }, 'x'],
    ["the client's own error code", 'ping', {}, { error: { code: 'closed', message: '' } }, ''],
    [
      'more than was asked for',
      'file.read',
      READ,
      { result: { sizeBytes: 5, eof: true } },
      '12345',
    ],
    ['more output than was asked for', 'command.start', START, output(span(5)), '12345'],
    ['lengths that do not add up', 'command.start', START, output(span(2)), '1'],
    ['bytes beyond the total', 'command.start', START, output(span(2, 1)), '12'],
  ])('refuses %s', async (_, op, params, body, payload) => {
    expect((await outcomeOf(op, params, body, Buffer.from(payload))).code).toBe('protocol');
  });

  it('describes one fault of a reply that has a million', async () => {
    const body = { result: { entries: Array(300_000).fill({}), next: null } };
    const error = await outcomeOf('file.list', { path: '/', depth: 1, limit: 1 }, body);
    expect([error.code, error.cause.issues.length]).toEqual(['protocol', 1]);
  });

  it('stops reading a flood that answers nothing, but never real replies', async () => {
    const [length, result] = [2 ** 19, { sizeBytes: 0, eof: false }];
    for (let n = 0; n < 40; n++) {
      const reply = await outcomeOf(
        'file.read',
        { ...READ, length },
        { result },
        Buffer.alloc(length),
      );
      expect(reply.payload.length).toBe(length);
    }
    for (let n = 0; n < 32; n++) agent.stream.push(Buffer.alloc(2 ** 20));
    await pass();
    expect(agent.stream.readableLength).toBeGreaterThan(8 * 2 ** 20);
  });

  it('settles a call whatever comes before or in its reply', async () => {
    await fc.assert(
      fc.asyncProperty(fc.uint8Array(), fc.json(), fc.jsonValue(), async (noise, json, result) => {
        agent.stream?.push(
          Buffer.concat([noise, encodeFrame(Buffer.from(json), Buffer.from(noise))]),
        );
        expect((await outcomeOf('command.list', {}, { result })).code).toBe('protocol');
      }),
      { seed: 2, numRuns: 300 },
    );
  });
});
