import { OffshootError } from '@offshoot/contracts';
import fc from 'fast-check';
import { expect, it } from 'vitest';
import { feed, follow } from './command-streams';

const command = { id: 'a', commandId: 'c' };
const exit = { outcome: 'exited', exitCode: 0, signal: null, durationMs: 1 };
const wrongState = new OffshootError('wrong_state', 'not now');

const page = (offset, text = '') => {
  const next = offset + text.length;
  return { data: btoa(text), offset, next, totalBytes: next };
};

/** Answers each call with the next of `replies`, and throws those that are errors. */
function fakeClient(...replies) {
  const calls = [];
  const call = async (name, request) => {
    calls.push({ name, ...request });
    const reply = replies.shift();
    if (reply instanceof Error) throw reply;
    return reply;
  };
  return { call, calls };
}

async function collect(events) {
  const all = [];
  for await (const event of events) all.push(event.data ? `${event.stream} ${event.data}` : event);
  return all;
}

it('follows by offset through a gap and a pause', async () => {
  const client = fakeClient(
    { stdout: page(5, 'ab'), stderr: page(0, 'e'), exit: null, done: false },
    wrongState,
    { state: 'paused' },
    { state: 'running' },
    { stdout: page(7, 'c'), stderr: page(1), exit, done: false },
    { stdout: page(8, 'd'), stderr: page(1), exit, done: true },
  );
  expect(await collect(follow(client, { ...command, stdoutOffset: 2 }))).toEqual([
    { type: 'dropped', stream: 'stdout', offset: 2, bytes: 3 },
    ...['stdout ab', 'stderr e', { type: 'paused' }, { type: 'resumed' }, 'stdout c', 'stdout d'],
    { type: 'exit', exit },
  ]);
  expect(client.calls[4]).toMatchObject({ stdoutOffset: 7, stderrOffset: 1 });
});

it.each([
  ['lost', 'sandbox_lost'],
  ['deleted', 'not_found'],
])('fails when a paused sandbox is %s', async (state, code) => {
  const events = follow(fakeClient(wrongState, { state }), command);
  await expect(collect(events)).rejects.toMatchObject({ code });
});

it('feeds each byte once, however little the guest takes at a time', async () => {
  const chunks = fc.array(fc.uint8Array({ maxLength: 50 }));
  const appetites = fc.array(fc.nat(20)).map((list) => [...list, 1]);
  const property = fc.asyncProperty(chunks, appetites, async (source, appetite) => {
    const taken = [];
    let closed = false;
    let turn = 0;
    const fakeGuest = {
      async call(_, { data, offset, close }) {
        expect([offset, closed]).toEqual([taken.length, false]);
        taken.push(...Buffer.from(data, 'base64').subarray(0, appetite[turn++ % appetite.length]));
        closed = close;
        return { offset: taken.length };
      },
    };
    await feed(fakeGuest, command, source);
    expect([Buffer.from(taken), closed]).toEqual([Buffer.concat(source), true]);
  });
  await fc.assert(property, { seed: 1 });
});

it('tells a pause that it just missed from a closed input', async () => {
  const running = (epoch) => ({ state: 'running', epoch });
  const missed = fakeClient(
    ...[wrongState, running(2), running(2), wrongState, running(3), running(3)],
    ...[{ offset: 1 }, { offset: 1 }],
  );
  await feed(missed, command, [Buffer.from('x')]);
  expect(missed.calls.at(-1)).toMatchObject({ offset: 1, close: true });

  const closed = fakeClient(wrongState, running(1), running(1), wrongState, running(1));
  await feed(closed, command, [Buffer.from('x'), Buffer.from('y')]);
  expect(closed.calls).toHaveLength(5);
});
