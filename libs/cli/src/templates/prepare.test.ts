import { setImmediate } from 'node:timers/promises';
import { expect, test, vi } from 'vitest';
import { Preparation } from './prepare';
import { localTemplate } from './sources';

vi.mock('./sources', () => ({ localTemplate: vi.fn(), authsFor: async () => ({}) }));

test.each([
  [2, 2],
  [undefined, 4],
])('with a concurrency of %s, %i local images are pulled at once', async (concurrency, most) => {
  let [running, peak] = [0, 0];
  vi.mocked(localTemplate).mockImplementation(async (_, name): Promise<any> => {
    peak = Math.max(peak, ++running);
    await setImmediate();
    running--;
    return { template: { name }, imported: true };
  });
  const call = vi.fn();
  const fakeAttendant: any = { start: (start: any) => start(), client: { call } };
  const images = [...'abcdef'].map((name) => `oci:${name}`);
  await new Preparation(fakeAttendant, images, { concurrency }).detach();
  expect(peak).toBe(most);
  expect(call.mock.calls[0]![1].images.sort()).toEqual(images);
});
