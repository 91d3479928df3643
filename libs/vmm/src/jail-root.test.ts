import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer, type RequestListener } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, onTestFinished, test } from 'vitest';
import { FirecrackerApi } from './firecracker/api';
import { JailRoot } from './jail-root';

let outside: string;
let inside: string;
let root: JailRoot;

beforeEach(async () => {
  outside = fs.mkdtempSync(join(tmpdir(), 'jail-'));
  inside = join(outside, 'deeper-than-a-socket-path-may-be'.repeat(5));
  fs.mkdirSync(inside);
  root = await JailRoot.open(inside, process.getuid!());
});
afterEach(async () => {
  await root.close();
  fs.rmSync(outside, { recursive: true });
});

async function fakeFirecracker(listener: RequestListener) {
  const server = createServer(listener).listen(join(outside, 'api.sock'));
  onTestFinished(() => void server.close());
  await once(server, 'listening');
  fs.linkSync(join(outside, 'api.sock'), join(inside, 'api.sock'));
  return new FirecrackerApi(() => root.connect('api.sock'));
}

test('a link to a file outside is neither read nor written', async () => {
  fs.writeFileSync(join(outside, 'secret'), 'abc');
  fs.symlinkSync(join(outside, 'secret'), join(inside, 'link'));
  await expect(root.read('link', 100)).rejects.toThrow(/ELOOP/);
  await expect(root.create('link', 'xyz')).rejects.toThrow(/EEXIST/);
  await root.remove('link');
  expect(fs.readFileSync(join(outside, 'secret'), 'utf8')).toBe('abc');
});

test('a lent path outlasts a close, after which no other is lent', async () => {
  fs.writeFileSync(join(inside, 'diff'), 'abc');
  const reading = root.withPath('diff', async (path) => {
    await fs.promises.stat(outside);
    await expect(root.read('diff', 3)).rejects.toThrow(/destroyed/);
    return fs.promises.readFile(path, 'utf8');
  });
  await root.close();
  expect(await reading).toBe('abc');
});

test('a socket is reached in a deep folder, but not through a link', async () => {
  const api = await fakeFirecracker((_request, reply) => reply.writeHead(204).end());
  await expect(api.call('PUT', '/actions', {})).resolves.toBe('');
  fs.symlinkSync(join(outside, 'api.sock'), join(inside, 'link'));
  await expect(root.connect('link')).rejects.toThrow(/not a socket/);
});

test("the API's refusals are printable, and its replies bounded", async () => {
  const api = await fakeFirecracker(({ url }, reply) => {
    const fault = JSON.stringify({ fault_message: 'no\u001bsuch drive' });
    reply.writeHead(400).end(url === '/long' ? 'x'.repeat(1 << 20) : fault);
  });
  await expect(api.call('GET', '/a')).rejects.toThrow('Firecracker refused GET /a: no such drive');
  await expect(api.call('GET', '/long')).rejects.toThrow(/too long/);
});
