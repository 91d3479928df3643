import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { blobsOf, type TestImage, type TestIndex } from './image';

/** The one account of a registry that was started with `auth`. */
export const REGISTRY_LOGIN = { username: 'tester', password: 'open:sesame' };
const HTPASSWD = 'tester:$2y$04$UTrQUQpxlaDsqek/C0FRLOQwHPzXVrjwT6VDwTedkaEP5.l1m3O0.';

export interface RegistryRequest {
  method: string;
  path: string;
  status: number;
  bytes: number;
}

export interface TestRegistry {
  /** `127.0.0.1:PORT` */
  host: string;
  /** `name` is like `team/app:1`. Returns the full reference. */
  push(name: string, image: TestImage | TestIndex): Promise<string>;
  /** Every request answered so far. */
  requests(): Promise<RegistryRequest[]>;
  /** The file that holds a blob, for a test that damages it. */
  blobFile(digest: string): string;
  stop(): Promise<void>;
}

/** A real `docker-registry` on a free loopback port. */
export async function startRegistry(options: { auth?: boolean } = {}): Promise<TestRegistry> {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-registry-'));
  await writeFile(join(dir, 'htpasswd'), HTPASSWD);
  const settings = {
    version: '0.1',
    log: { level: 'info' },
    storage: { filesystem: { rootdirectory: dir } },
    http: { addr: '127.0.0.1:0', secret: 'test' },
    ...(options.auth && { auth: { htpasswd: { realm: 'test', path: join(dir, 'htpasswd') } } }),
  };
  await writeFile(join(dir, 'config.yml'), JSON.stringify(settings));
  const server = spawn('docker-registry', ['serve', join(dir, 'config.yml')], {
    stdio: ['ignore', 'pipe', 'pipe'],
    env: { PATH: process.env.PATH },
  });
  const host = await new Promise<string>((resolve, reject) => {
    let last = '';
    createInterface(server.stderr).on('line', (line) => {
      const address = /listening on ([\d.:]+)/.exec((last = line))?.[1];
      if (address) resolve(address);
    });
    server.on('error', reject).on('close', () => reject(new Error(`docker-registry: ${last}`)));
  });
  const log: RegistryRequest[] = [];
  const accessLog = createInterface(server.stdout).on('line', (line) => {
    const [, method = '', path = '', status, bytes] =
      /"(\w+) (\S+) \S+" (\d+) (\d+)/.exec(line) ?? [];
    log.push({ method, path, status: Number(status), bytes: Number(bytes) });
  });

  const login = btoa(`${REGISTRY_LOGIN.username}:${REGISTRY_LOGIN.password}`);
  async function send(method: string, path: string, body?: Buffer, type?: string) {
    const headers = {
      authorization: `Basic ${login}`,
      'content-type': type ?? 'application/octet-stream',
    };
    const response = await fetch(new URL(path, `http://${host}`), { method, headers, body });
    const text = await response.text();
    if (!response.ok) throw new Error(`${method} ${path} gave ${response.status}: ${text}`);
    return response;
  }

  let marks = 0;
  return {
    host,
    async push(name, image) {
      const [repository, tag = 'latest'] = name.split(':');
      for (const { digest, data, mediaType } of blobsOf(image)) {
        if (/\.(manifest|index)\./.test(mediaType)) {
          const as = digest === image.manifest.digest ? tag : digest;
          await send('PUT', `/v2/${repository}/manifests/${as}`, data, mediaType);
        } else {
          const started = await send('POST', `/v2/${repository}/blobs/uploads/`);
          await send('PUT', `${started.headers.get('location')}&digest=${digest}`, data);
        }
      }
      return `${host}/${repository}:${tag}`;
    },
    async requests() {
      // The log lags behind the answers, so wait for a request of our own to show in it.
      const mark = `/v2/?mark=${marks++}`;
      await send('GET', mark);
      while (!log.some(({ path }) => path === mark)) await once(accessLog, 'line');
      return log.filter(({ path }) => !path.startsWith('/v2/?mark='));
    },
    blobFile(digest) {
      const hex = digest.slice('sha256:'.length);
      return join(dir, 'docker/registry/v2/blobs/sha256', hex.slice(0, 2), hex, 'data');
    },
    async stop() {
      if (server.kill('SIGKILL')) await once(server, 'close');
      await rm(dir, { recursive: true, force: true });
    },
  };
}
