import { readdirSync, readFileSync } from 'node:fs';
import { expect, onTestFinished, test } from 'vitest';
import { scratchDir } from '@offshoot/testing';
import { writeDurably } from './durable';

test('a write whose source fails leaves the old file, and nothing else', async () => {
  const dir = scratchDir(onTestFinished);
  async function* chunks(fail: boolean) {
    yield* [Buffer.from('one '), Buffer.from('two')];
    if (fail) throw new Error('the source broke');
  }
  await writeDurably(`${dir}/file`, 'old');
  await expect(writeDurably(`${dir}/file`, chunks(true))).rejects.toThrow('the source broke');
  expect([readdirSync(dir), readFileSync(`${dir}/file`, 'utf8')]).toEqual([['file'], 'old']);
  await writeDurably(`${dir}/file`, chunks(false));
  expect(readFileSync(`${dir}/file`, 'utf8')).toBe('one two');
});
