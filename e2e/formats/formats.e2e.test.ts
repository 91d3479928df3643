import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { extract } from 'tar';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { FILES, FIXTURES, type Recorded } from './fixture';

const names = readdirSync(FIXTURES).flatMap((file) => /^(.*)\.json$/.exec(file)?.[1] ?? []);
test('there is a fixture', () => expect(names).not.toEqual([]));

describe.each(names)('what release %s stored', (name) => {
  const recorded: Recorded = JSON.parse(readFileSync(join(FIXTURES, `${name}.json`), 'utf8'));
  let stack: Stack;
  const read = async (id: string, path: string) =>
    atob((await stack.client.call('file.read', { id, path })).data);

  beforeAll(async () => {
    const prepare = (cwd: string) => extract({ file: join(FIXTURES, `${name}.tar.gz`), cwd });
    stack = await startStack({ prepare, env: { OFFSHOOT_POOL_SIZE: '0' } });
  });
  afterAll(() => stack?.stop());

  test('reads as it did: records, steps, groups, templates, secrets, the audit log and the ledger', async () => {
    for (const [name, request, result] of recorded.answers) {
      await waitFor(async () =>
        expect(await stack.client.call(name, request as never), name).toMatchObject(
          result as object,
        ),
      );
    }
  });

  test('admits its key, and serves its artifact', async () => {
    const lab = await stack.connect('http', 0, recorded.apiKey);
    expect((await lab.call('sandbox.list', {})).sandboxes).toEqual([]);
    const { url } = await stack.client.call('artifact.link', { id: recorded.artifactId });
    expect(await (await fetch(url)).text()).toBe(FILES.own);
  });

  test('resumes its sandbox, starts its image and mounts its volume', async () => {
    const { id } = await stack.client.call('sandbox.resume', { id: recorded.sandboxId });
    expect([await read(id, FILES.image), await read(id, FILES.own)]).toEqual([
      FILES.image,
      FILES.own,
    ]);
    const reader = await stack.create({
      template: 'tiny',
      volumes: [{ name: 'data', path: '/data' }],
    });
    expect(await read(reader, FILES.volume)).toBe(FILES.volume);
  });
});
