import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { unframed } from './connect';
import { filesIn } from './uploads';

const SEEDED = { seed: 1, numRuns: 200 };

async function encoded(files) {
  const form = new FormData();
  for (const [name, bytes] of files) form.append('file', new Blob([bytes]), name);
  const sent = new Response(form);
  return { type: sent.headers.get('content-type'), bytes: Buffer.from(await sent.arrayBuffer()) };
}

/** Adds each file to `whole` once it has been read to its end. */
async function read(bytes, type, pieceBytes, whole = []) {
  const pieces = Array.from({ length: Math.ceil(bytes.length / pieceBytes) }, (_, n) =>
    bytes.subarray(n * pieceBytes, (n + 1) * pieceBytes),
  );
  for await (const { name, body } of filesIn(Readable.from(pieces), { 'content-type': type })) {
    whole.push([name, await buffer(body)]);
  }
  return whole;
}

const name = fc.string({ unit: fc.constantFrom(...'a/. é"😀;='), minLength: 1, maxLength: 12 });
const content = fc
  .string({ unit: fc.constantFrom(...'-\r\n\0ÿa'), maxLength: 40 })
  .map((text) => Buffer.from(text, 'latin1'));
const files = fc.array(fc.tuple(name, content), { minLength: 1, maxLength: 4 });
const pieceBytes = fc.integer({ min: 1, max: 300 });

test("a form's names and bytes arrive as they were, however it is cut into pieces", () =>
  fc.assert(
    fc.asyncProperty(files, pieceBytes, async (sent, size) => {
      const { type, bytes } = await encoded(sent);
      expect(await read(bytes, type, size)).toEqual(sent);
    }),
    SEEDED,
  ));

test('a form that stops short is refused, and no part of a file passes for all of it', () =>
  fc.assert(
    fc.asyncProperty(files, pieceBytes, fc.nat(), async (sent, size, cut) => {
      const { type, bytes } = await encoded(sent);
      const whole = [];
      const short = bytes.subarray(0, cut % bytes.lastIndexOf('--'));
      await expect(read(short, type, size, whole)).rejects.toMatchObject({
        code: 'invalid_request',
      });
      expect(whole).toEqual(sent.slice(0, whole.length));
    }),
    SEEDED,
  ));

test('a request is one plain frame, or is refused', () => {
  const check = (flags, length, rest) => {
    const bytes = Buffer.concat([Buffer.from([flags, 0, 0, 0, length]), rest]);
    if (flags === 0 && length === rest.length) expect(unframed(bytes)).toEqual(Buffer.from(rest));
    else expect(() => unframed(bytes)).toThrow(/one frame/);
    expect(() => unframed(bytes.subarray(0, length))).toThrow(/one frame/);
  };
  fc.assert(fc.property(fc.nat(2), fc.nat(4), fc.uint8Array({ maxLength: 4 }), check), SEEDED);
});
