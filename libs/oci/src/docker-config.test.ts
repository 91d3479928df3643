import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { scratchDir } from '@offshoot/testing';
import { expect, onTestFinished, test } from 'vitest';
import { dockerAuth } from './docker-config';

const login = (pair: string) => ({ auth: Buffer.from(pair).toString('base64') });

/** Each helper is the body of a shell script. */
function setUp(config: object | string, helpers: Record<string, string> = {}) {
  const dir = scratchDir(onTestFinished);
  writeFileSync(
    join(dir, 'config.json'),
    typeof config === 'string' ? config : JSON.stringify(config),
  );
  for (const [name, script] of Object.entries(helpers)) {
    writeFileSync(join(dir, `docker-credential-${name}`), `#!/bin/sh\n${script}`, { mode: 0o755 });
  }
  return { DOCKER_CONFIG: dir, PATH: `${dir}:/usr/bin:/bin` };
}

test('finds passwords and tokens under every spelling of a registry', async () => {
  const env = setUp({
    auths: {
      'https://index.docker.io/v1/': login('hub:pä:ss'),
      'https://a.example/v2/': login('url:x'),
      'a.example': login('exact:x\n'),
      'b.example:5000': { username: 'plain', password: 'y' },
      'c.example': { ...login('0000:'), identitytoken: 'refresh' },
      'd.example': {},
    },
  });
  expect(await dockerAuth('docker.io', env)).toEqual({ username: 'hub', password: 'pä:ss' });
  expect(await dockerAuth('a.example', env)).toEqual({ username: 'exact', password: 'x' });
  expect(await dockerAuth('b.example:5000', env)).toEqual({ username: 'plain', password: 'y' });
  expect(await dockerAuth('c.example', env)).toEqual({ identityToken: 'refresh' });
  for (const other of ['b.example', 'd.example', 'constructor']) {
    expect(await dockerAuth(other, env)).toBeUndefined();
  }
});

test('reads the file in the home folder, with a BOM and CRLF, and needs none', async () => {
  const HOME = scratchDir(onTestFinished);
  expect(await dockerAuth('a.example', { HOME })).toBeUndefined();
  expect(await dockerAuth('a.example', setUp('\n'))).toBeUndefined();
  mkdirSync(join(HOME, '.docker'));
  const text = JSON.stringify({ auths: { 'a.example': login('u:p') } }, null, 2);
  writeFileSync(join(HOME, '.docker/config.json'), `\ufeff${text.replaceAll('\n', '\r\n')}`);
  expect(await dockerAuth('a.example', { HOME })).toEqual({ username: 'u', password: 'p' });
});

test("asks a registry's own helper, then the store, then the file", async () => {
  const env = setUp(
    {
      credsStore: 'store',
      credHelpers: { 'own.example': 'own', 'exempt.example': '' },
      auths: { 'file.example': login('file:x'), 'exempt.example': login('exempt:x') },
    },
    {
      own: `[ "$1" = get ] && echo '{"Username": "<token>", "Secret": "refresh"}'`,
      store: `server=$(cat)
        [ $server = file.example ] && { echo credentials not found in native keychain; exit 1; }
        echo '{"Username": "stored", "Secret": "'$server'"}'`,
    },
  );
  expect(await dockerAuth('own.example', env)).toEqual({ identityToken: 'refresh' });
  expect(await dockerAuth('docker.io', env)).toEqual({
    username: 'stored',
    password: 'https://index.docker.io/v1/',
  });
  expect(await dockerAuth('file.example', env)).toMatchObject({ username: 'file' });
  expect(await dockerAuth('exempt.example', env)).toMatchObject({ username: 'exempt' });
});

test.each([
  ['{"auths": {"a.example": {"auth": hunter2}}}', '', /config.json is not valid JSON/],
  [{ auths: { 'a.example': { auth: 'me:hunter2' } } }, '', /USER:PASSWORD in base64/],
  ['{\n"psFormat": "hunter2",\n}', '', /is not valid JSON .*line 3/],
  [{ auths: ['hunter2'] }, '', /auths: .*record/],
  [{ credsStore: 'absent' }, '', /docker-credential-absent is not on the PATH/],
  [{ credsStore: '../x' }, '', /cannot name a credential helper/],
  [{ credsStore: 'x' }, 'echo hunter2; echo hunter2 >&2; exit 3', /failed \(3\)/],
  [{ credsStore: 'x' }, 'echo hunter2', /answer of docker-credential-x is not valid JSON/],
])('%j with the helper %j fails, and shows no secret', async (config, x, why) => {
  const error = await dockerAuth('a.example', setUp(config, { x })).catch((error) => error);
  expect(error.message).toMatch(why);
  expect(`${error.message} ${error.cause}`).not.toContain('hunter2');
});

test('a helper that hangs is ended', async () => {
  const env = setUp({ credsStore: 'x' }, { x: 'exec sleep 600' });
  await expect(dockerAuth('a.example', env, 50)).rejects.toThrow(/did not answer/);
});
