import { once } from 'node:events';
import { buffer } from 'node:stream/consumers';
import { finished } from 'node:stream/promises';
import { beforeEach, describe, expect, it, vi } from 'vitest';
import { FakeAgent } from './fake-agent';
import { GuestClient, MAX_CHUNK_BYTES, openTunnel, readFileStream, writeFileStream } from './index';

const entry = {
  name: 'a',
  path: '/a',
  type: 'file',
  sizeBytes: 0,
  mode: 0,
  uid: 0,
  gid: 0,
  owner: 'root',
  group: 'root',
  modifiedMs: 0,
  symlinkTarget: null,
};

let agent: FakeAgent;
let client: GuestClient;
const sent = (count: number) =>
  vi.waitFor(() => expect(agent.requests).toHaveLength(count), { timeout: 30_000 });

beforeEach(() => {
  agent = new FakeAgent();
  client = new GuestClient(agent.connect);
  return () => client.close('the test is over');
});

describe('streams over a fake agent', () => {
  it('truncate first, keep four writes in flight, and fail with any of them once all have landed', async () => {
    const file = writeFileStream(client, { path: '/a' }).end(Buffer.alloc(9 * MAX_CHUNK_BYTES));
    await sent(1);
    agent.answer(agent.requests[0], { entry });
    await sent(5);
    expect(agent.requests.map(({ params }) => [params.offset, params.truncate])).toEqual(
      [0, 1, 2, 3, 4].map((n) => [n * MAX_CHUNK_BYTES, n === 0]),
    );
    agent.stream.push(agent.wire(agent.requests[3], { error: { code: 'no_space', message: '' } }));
    await vi.waitFor(() => expect(file.destroyed).toBe(true), { timeout: 30_000 });
    expect(file.closed).toBe(false);
    for (const n of [1, 2, 4]) agent.answer(agent.requests[n], { entry });
    await expect(finished(file)).rejects.toMatchObject({ code: 'no_space' });
  });

  it('do not spin on a read that never advances', async () => {
    agent.onRequest = (request) => agent.answer(request, { sizeBytes: 9, eof: false });
    const read = buffer(readFileStream(client, { path: '/a' }));
    await expect(read).rejects.toMatchObject({ code: 'protocol' });
  });

  it('continue a partial tunnel write, and close on an impossible offset', async () => {
    const offsets = [2, 99];
    agent.onRequest = (request) =>
      agent.answer(request, request.op === 'tunnel.write' ? { offset: offsets.shift() } : {});
    const tunnel = await openTunnel(client, 80);
    tunnel.write('abcd');
    expect((await once(tunnel, 'error'))[0].code).toBe('protocol');
    expect(agent.requests.map(({ op, payload }) => `${op} ${payload}`)).toEqual([
      'tunnel.open ',
      'tunnel.write abcd',
      'tunnel.write cd',
      'tunnel.close ',
    ]);
  });
});
