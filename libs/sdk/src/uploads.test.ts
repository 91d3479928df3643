import { randomBytes } from 'node:crypto';
import { MAX_CHUNK_BYTES, OffshootError } from '@offshoot/contracts';
import { describe, expect, it } from 'vitest';
import { inPieces, uploadMissing, uploadSourceOf } from './uploads';

/** A fake platform that takes uploads in pieces. `beforeWrite` may make it forget them. */
function fakePlatform(beforeWrite?) {
  const [parts, whole] = [new Map(), new Map()];
  let writes = 0;
  const client = {
    async call(name, { digests, digest, sizeBytes, offset, data }) {
      if (name === 'upload.missing') return { missing: digests.filter((each) => !whole.has(each)) };
      writes++;
      beforeWrite?.(writes, parts);
      const had = parts.get(digest) ?? Buffer.alloc(0);
      if (offset > had.length) throw new OffshootError('wrong_state', 'a gap');
      const now = Buffer.concat([had, Buffer.from(data, 'base64').subarray(had.length - offset)]);
      (now.length === sizeBytes ? whole : parts).set(digest, now);
      return { receivedBytes: now.length };
    },
  };
  const upload = (sources, options?) => uploadMissing(client, inPieces(client), sources, options);
  return { parts, whole, upload, writes: () => writes };
}

describe('uploadMissing', () => {
  const data = randomBytes(2.5 * MAX_CHUNK_BYTES);

  it('sends each missing file once, whatever its size, and tells its progress', async () => {
    const { whole, upload, writes } = fakePlatform();
    const contents = [data, Buffer.alloc(0), data.subarray(0, MAX_CHUNK_BYTES)];
    const sources = await Promise.all([...contents, data].map(uploadSourceOf));
    const sent = new Map();
    await upload(sources, { onProgress: ({ digest }, bytes) => sent.set(digest, bytes) });
    await upload(sources);
    expect(contents.every((content, n) => content.equals(whole.get(sources[n].digest)))).toBe(true);
    expect([...sent.values()]).toEqual(contents.map(({ length }) => length));
    expect(writes()).toBe(5);
  });

  it('starts over when the earlier pieces are lost, and skips those that are there', async () => {
    const source = await uploadSourceOf(data);
    const forgetful = fakePlatform((writes, parts) => writes === 2 && parts.clear());
    await forgetful.upload([source]);
    expect(data.equals(forgetful.whole.get(source.digest))).toBe(true);

    const { parts, upload, writes } = fakePlatform();
    parts.set(source.digest, data.subarray(0, 2 * MAX_CHUNK_BYTES));
    await upload([source]);
    expect(writes()).toBe(2);
  });

  it('refuses a source that is not of the size it gave', async () => {
    const source = await uploadSourceOf(Buffer.from('four'));
    const { upload } = fakePlatform();
    await expect(upload([{ ...source, sizeBytes: 5 }])).rejects.toThrow('shorter');
    await expect(upload([{ ...source, sizeBytes: 3 }])).rejects.toThrow('longer');
  });
});
