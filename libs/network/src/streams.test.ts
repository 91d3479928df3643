import { once } from 'node:events';
import { Duplex, PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { connect } from 'node:tls';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Redactor } from './redactor';
import { serverNameOf } from './server-name';

const helloFor = (servername) =>
  new Promise<Buffer>((resolve) => {
    const socket = new Duplex({ read() {}, write: resolve });
    connect({ socket, servername }).on('error', () => undefined);
  });

function clientOf(pieces) {
  const client = new PassThrough();
  for (const piece of pieces) client.write(piece);
  return client;
}

test('the name is read from a hello in any pieces, and all its bytes are put back', async () => {
  const hello = await helloFor('api.test');
  const client = clientOf([...hello].map((byte) => Buffer.from([byte])));
  expect(await serverNameOf(client)).toBe('api.test');
  expect(client.read()).toEqual(hello);
  expect(await serverNameOf(clientOf([await helloFor(undefined)]))).toBeUndefined();
  expect(await serverNameOf(clientOf(['GET / HTTP/1.1\r\n\r\n']))).toBeUndefined();
});

test('a damaged hello gives a name or none, and never fails', async () => {
  const hello = await helloFor('api.test');
  await fc.assert(
    fc.asyncProperty(fc.nat(hello.length - 1), fc.nat(255), async (at, byte) => {
      const client = clientOf([Buffer.from(hello).fill(byte, at, at + 1)]);
      const name = serverNameOf(client);
      setImmediate(() => client.destroy());
      expect(['string', 'undefined']).toContain(typeof (await name));
    }),
    { seed: 1, numRuns: 300 },
  );
});

test('a secret is masked wherever the stream is cut, and all else passes', async () => {
  const secret = 'abcabd-key';
  const pieces = fc.array(fc.constantFrom(secret, 'abc', 'abd-key', 'ab', 'x', 'cabd-', 'key'));
  await fc.assert(
    fc.asyncProperty(pieces, async (all) => {
      const masked = Readable.from(all.map((piece) => Buffer.from(piece))).pipe(
        new Redactor([secret]).stream(),
      );
      expect(await text(masked)).toBe(all.join('').replaceAll(secret, '**********'));
    }),
    { seed: 1, numRuns: 500 },
  );
});

test("a stream that pauses on a secret's start goes on, and the rest is still masked", async () => {
  const stream = new Redactor(['sk-12345678']).stream();
  const seen = [];
  stream.on('data', (bytes) => seen.push(`${bytes}`)).write('sk-');
  await once(stream, 'data');
  await once(stream.end('12345678!'), 'end');
  expect(seen).toEqual(['sk-', '********!']);
});
