import { startServer, type TestServer } from './server';

/** A real NATS server with JetStream. */
export async function startNats(): Promise<TestServer> {
  const { port, ...server } = await startServer({
    name: 'nats',
    command: 'nats-server',
    args: ({ host, port, dir }) => ['-a', host, '-p', `${port}`, '--jetstream', '-sd', dir],
    greeting: { send: '', expect: /^INFO / },
  });
  return { url: `nats://127.0.0.1:${port}`, ...server };
}
