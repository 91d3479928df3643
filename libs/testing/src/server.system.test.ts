import { Redis } from 'ioredis';
import { connect } from 'nats';
import { expect, onTestFinished, test } from 'vitest';
import { chooseImage } from './containers';
import { startNats } from './nats';
import { startRedis } from './redis';

test('Redis is gone when killed, and comes back on its port with its data', async () => {
  const server = await startRedis();
  onTestFinished(() => server.stop());
  async function ask(...command: [string, ...string[]]) {
    const redis = new Redis(server.url, { retryStrategy: () => null }).on('error', () => undefined);
    return redis.call(...command).finally(() => redis.disconnect());
  }
  await ask('set', 'a', '1');
  await server.kill();
  await expect(ask('ping')).rejects.toThrow();
  await server.restart();
  expect(await ask('get', 'a')).toBe('1');
});

test('NATS has JetStream, and keeps a stream across a restart', async () => {
  const server = await startNats();
  onTestFinished(() => server.stop());
  async function withStreams(use) {
    const nats = await connect({ servers: server.url });
    return use((await nats.jetstreamManager()).streams).finally(() => nats.close());
  }
  await withStreams((streams) => streams.add({ name: 'kept', subjects: ['kept'] }));
  await server.restart();
  expect(await withStreams((streams) => streams.names().next())).toEqual(['kept']);
});

test('a way that is asked for is taken or refused', async () => {
  const choose = (way: string) =>
    chooseImage('s3', { OFFSHOOT_TEST_SERVERS: way, S3_IMAGE: 'offshoot-no-such-image' });
  for (const way of ['local', 'auto']) expect((await choose(way)).image).toBe(null);
  await expect(choose('containers')).rejects.toThrow(/asks for containers, but .*Docker engine/);
  await expect(choose('docker')).rejects.toThrow('is one of auto, containers, local');
});
