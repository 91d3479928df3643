import { expect, test, vi } from 'vitest';
import { obtainTemplate } from './sources';

vi.mock('@offshoot/oci', async (original) => ({
  ...(await original<object>()),
  dockerAuth: async () => ({ identityToken: 'secret' }),
}));

test.each([
  ['r.test/a:1', 4096, true],
  ['r.test/a:1', 8192, false],
  ['r.test/a:1', undefined, false],
  ['its-id', 4096, false],
])('a create from %s with a disk of %s MiB prepares it: %s', async (text, diskMib, prepares) => {
  const fakeClient: any = {
    call: vi.fn(async () => ({ id: 'its-id', name: 'r.test/a:1', diskMib: 8192 })),
    followJob: () => [{ type: 'end', job: { error: null } }],
  };
  expect(await obtainTemplate(fakeClient, text, diskMib)).toBe(text);
  const auths = { 'r.test': { identityToken: 'secret' } };
  expect(fakeClient.call.mock.calls.slice(1).map((call: any) => call.slice(0, 2))).toEqual(
    prepares ? [['template.prepare', { images: [text], boot: false, diskMib, auths }]] : [],
  );
});
