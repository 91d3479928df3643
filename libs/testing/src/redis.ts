import { startServer, type TestServer } from './server';

/** A real Redis that, like a cluster's, syncs before it acknowledges. */
export async function startRedis(): Promise<TestServer> {
  const { port, ...server } = await startServer({
    name: 'redis',
    command: 'redis-server',
    args: ({ host, port, dir }) => [
      ...['--bind', host, '--port', `${port}`, '--dir', dir, '--protected-mode', 'no'],
      ...['--save', '', '--appendonly', 'yes', '--appendfsync', 'always'],
    ],
    greeting: { send: 'PING\r\n', expect: /^\+PONG/ },
  });
  return { url: `redis://127.0.0.1:${port}`, ...server };
}
