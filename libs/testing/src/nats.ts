import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, readdir, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { waitFor } from './wait';

/** A real nats-server with JetStream, on a free loopback port. */
export async function startNats(): Promise<{ url: string; stop(): Promise<void> }> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-nats-'));
  const server = spawn(
    'nats-server',
    [
      '--addr',
      '127.0.0.1',
      '--port',
      '-1',
      '--jetstream',
      '--store_dir',
      dir,
      '--ports_file_dir',
      dir,
    ],
    { stdio: 'ignore', env: { PATH: `${process.env.PATH}:/usr/sbin` } },
  );
  await once(server, 'spawn');
  const url = await waitFor(async () => {
    const file =
      (await readdir(dir)).find((name) => name.endsWith('.ports')) ?? 'no ports file yet';
    return (JSON.parse(await readFile(join(dir, file), 'utf8')) as { nats: [string] }).nats[0];
  });
  return {
    url,
    async stop() {
      if (server.kill('SIGKILL')) await once(server, 'exit');
      await rm(dir, { recursive: true, force: true });
    },
  };
}
