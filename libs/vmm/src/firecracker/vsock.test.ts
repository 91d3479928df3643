import { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { requestPort } from './vsock';

/** A fake of Firecracker's end, which sends these pieces and hangs up. */
function fakeSocket(pieces: (string | Uint8Array)[], written: string[] = []) {
  return new Duplex({
    allowHalfOpen: false,
    read() {
      setImmediate(() => this.push(pieces.shift() ?? null));
    },
    write(chunk, _encoding, done) {
      written.push(`${chunk}`);
      done();
    },
  });
}

test("the guest's first bytes stay in the stream, however the greeting is cut", async () => {
  const stream = 'OK 1073741824\nhello';
  for (let cut = 1; cut < stream.length; cut++) {
    const written: string[] = [];
    const socket = fakeSocket([stream.slice(0, cut), stream.slice(cut)], written);
    expect(await requestPort(socket, 1024)).toBe(true);
    expect(written).toEqual(['CONNECT 1024\n']);
    expect(await text(socket)).toBe('hello');
  }
});

test('a hang-up means that nothing listens', async () => {
  expect(await requestPort(fakeSocket([]), 1024)).toBe(false);
});

test('noise is never taken for a greeting', async () => {
  const noise = fc.array(fc.uint8Array({ minLength: 1, maxLength: 40 }), { maxLength: 4 });
  const property = fc.asyncProperty(noise, async (pieces) => {
    const outcome = await requestPort(fakeSocket([...pieces]), 1).catch((error) => error.message);
    expect([false, "Firecracker's vsock greeting is malformed"]).toContain(outcome);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});
