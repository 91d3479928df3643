import { expect, test } from 'vitest';
import { MAX_OUTPUT_BYTES } from '@offshoot/contracts';
import { headAsText, MAX_JSON_BYTES } from './output';

test('whole output is not cut, and a cut never splits a character', () => {
  const bytes = Buffer.from('aé€');
  expect(headAsText(bytes, bytes.length)).toEqual({ text: 'aé€', cut: false });
  expect(headAsText(bytes.subarray(0, -1), bytes.length)).toEqual({ text: 'aé', cut: true });
});

test.each([0x00, 0x22, 0xff])(
  'a full stream of byte %i fits a reply, and says that it is cut',
  (byte) => {
    const { text, cut } = headAsText(Buffer.alloc(MAX_OUTPUT_BYTES, byte), MAX_OUTPUT_BYTES);
    const sent = Buffer.byteLength(JSON.stringify(text));
    expect([cut, sent <= MAX_JSON_BYTES, sent > MAX_JSON_BYTES / 2]).toEqual([true, true, true]);
  },
);
