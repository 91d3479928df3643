import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import * as z from 'zod';
import { OffshootError } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { startNats, waitFor } from '@offshoot/testing';
import { Bus } from './bus';

const echo = { name: 'mirror.echo', request: z.string(), result: z.string() };
let nats: Awaited<ReturnType<typeof startNats>>;
beforeAll(async () => void (nats = await startNats()));
afterAll(() => nats.stop());

async function open(handle?: (text: string) => Promise<string> | string) {
  const bus = await Bus.connect({
    url: nats.url,
    name: 'test',
    timeoutScale: 1,
    log: createLogger('test', 'fatal'),
  });
  onTestFinished(() => bus.close());
  if (handle) bus.serve(echo, handle);
  await bus.nats.flush();
  return bus;
}

test('a typed error crosses the bus, and any other keeps its details to itself', async () => {
  const caller = await open();
  await expect(caller.call(echo, '')).rejects.toMatchObject({
    code: 'unavailable',
    message: 'mirror is not running',
  });
  await open((text) => {
    if (text === 'typed') throw new OffshootError('no_space', 'full');
    if (text === 'bug') throw new Error('a secret path');
    return text.repeat(3);
  });
  expect(await caller.call(echo, 'a')).toBe('aaa');
  await expect(caller.call(echo, 'typed')).rejects.toMatchObject({
    code: 'no_space',
    message: 'full',
  });
  await expect(caller.call(echo, 'bug')).rejects.toMatchObject({
    code: 'internal',
    message: expect.not.stringContaining('secret'),
  });
  for (const bytes of [400_000, 1_100_000]) {
    await expect(caller.call(echo, 'x'.repeat(bytes))).rejects.toMatchObject({ code: 'too_large' });
  }
});

test('a drain finishes work in flight, and tells what outlasts it to retry', async () => {
  const finish = new Map<string, (text: string) => void>();
  const server = await open((text) => new Promise((resolve) => finish.set(text, resolve)));
  const caller = await open();
  const [quick, slow] = [
    caller.call(echo, 'quick'),
    caller.call(echo, 'slow').catch((error) => error),
  ];
  await waitFor(() => finish.size === 2);
  const drained = server.drain(200);
  finish.get('quick')!('done');
  expect(await quick).toBe('done');
  await drained;
  expect(await slow).toMatchObject({
    code: 'unavailable',
    retryable: true,
    message: 'the service is stopping',
  });
});

test('a call fails when its server falls silent', async () => {
  const handle = vi.fn(() => new Promise<string>(() => undefined));
  const server = await open(handle);
  const caller = await Bus.connect({
    url: nats.url,
    name: 'test',
    timeoutScale: 0.2,
    log: createLogger('test', 'fatal'),
  });
  onTestFinished(() => caller.close());
  const call = caller.call(echo, '').catch((error) => error);
  await waitFor(() => expect(handle).toHaveBeenCalled());
  await server.close();
  expect(await call).toMatchObject({ code: 'unavailable', message: 'mirror stopped answering' });
});

test('a broadcast gathers every replica, or those of one service', async () => {
  const caller = await open();
  expect(await caller.broadcast(echo, '', { waitMs: 600_000 })).toEqual([]);
  for (const [name, id] of ['a1', 'a2', 'b1', 'b2']) {
    const log = createLogger('test', 'fatal');
    const bus = await Bus.connect({ url: nats.url, name: name!, timeoutScale: 1, log });
    onTestFinished(() => bus.close());
    bus.serveEach(echo, (text) => (text === id ? Promise.reject(new Error()) : `${name}${id}`));
    await bus.nats.flush();
  }
  const ask = async (text: string, count: number, service?: string) => {
    const isEnough = (results: string[]) => results.length === count;
    return (await caller.broadcast(echo, text, { waitMs: 60_000, service, isEnough })).sort();
  };
  expect(await ask('', 4)).toEqual(['a1', 'a2', 'b1', 'b2']);
  expect(await ask('', 2, 'b')).toEqual(['b1', 'b2']);
  expect(await ask('1', 2)).toEqual(['a2', 'b2']);
  expect(await caller.broadcast(echo, '1', { waitMs: 50, service: 'a' })).not.toContain('a1');
});
