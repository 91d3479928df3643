import { afterEach, expect, test, vi } from 'vitest';
import { OffshootError, type Client } from '@offshoot/sdk';
import { Recording } from './recording';

afterEach(() => vi.useRealTimers());

test('the start of a long command is kept, though the services have since forgotten it', async () => {
  vi.useFakeTimers();
  let remembered: object[] = [];
  const fakeCall = async (name: string, _request: object, options?: { traceparent?: string }) => {
    if (name !== 'trace.get') {
      const parentSpanId = options?.traceparent?.split('-')[2];
      return parentSpanId && remembered.push({ spanId: name, parentSpanId });
    }
    if (remembered.length === 0) throw new OffshootError('not_found', 'there is no trace');
    return { spans: remembered, cut: 0, incomplete: false };
  };
  const recording = new Recording();
  const client = recording.join({ call: fakeCall } as unknown as Client);
  expect(await recording.read()).toBeUndefined();

  await client.call('sandbox.create', { template: 'base' });
  await client.call('sandbox.timeout', { id: 'one', timeoutMs: 1000 });
  await vi.runAllTimersAsync();
  remembered = [];
  const create = { spanId: 'sandbox.create' };
  expect(await recording.read()).toMatchObject({ spans: [create], incomplete: true });
  await client.call('sandbox.delete', { id: 'one' });
  const spans = [create, { spanId: 'sandbox.delete' }];
  expect(await recording.read()).toMatchObject({ spans, incomplete: false });
});
