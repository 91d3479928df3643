import { once } from 'node:events';
import { createServer } from 'node:http';
import { expect, onTestFinished, test } from 'vitest';
import { download } from './build/download';
import { Fence } from './fence';
import { Transport } from './import/registry/transport';

const fence = new Fence({ opened: ['10.9.0.0/16'], closed: ['10.9.9.9', '198.51.100.0/24'] });

test('only public addresses and opened ranges pass, in any spelling', () => {
  const open = ['203.0.113.7', '10.9.1.1', '2001:db8::1'];
  const closed = [
    ...['127.0.0.1', '10.8.0.1', '10.9.9.9', '198.51.100.1', '169.254.169.254', '0.0.0.0'],
    ...['::1', '::', '::ffff:127.0.0.1', 'fd00::1', 'fe80::1', '64:ff9b::a00:1'],
  ];
  expect([...open, ...closed].filter((address) => fence.allows(address))).toEqual(open);
  expect([fence.around('default'), fence.around('other')]).toEqual([undefined, fence]);
});

test('neither a pull nor an ADD reaches a server on loopback, by its address or its name', async () => {
  let connections = 0;
  const server = createServer((_request, response) => response.end()).on(
    'connection',
    () => connections++,
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void server.close());
  const transport = new Transport({ env: {}, stallMs: 60_000, fence });
  for (const host of ['127.0.0.1', 'localhost', '0x7f.1']) {
    const url = new URL(`http://${host}:${server.address().port}/`);
    await expect(transport.send({ url })).rejects.toMatchObject({ code: 'permission_denied' });
    const tools = { signal: new AbortController().signal, fence };
    await expect(download({ url: url.href }, tools)).rejects.toThrow('has a private address');
  }
  expect(connections).toBe(0);
});
