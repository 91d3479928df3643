import { execFile } from 'node:child_process';
import { chmodSync, existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { cacheDir, checkoutRoot } from '@offshoot/assets';

const NOBODY = 65_534;
const scratch = mkdtempSync(join(tmpdir(), 'offshoot-package-'));
const inherited = Object.entries(process.env).filter(
  ([name]) => !/^(OFFSHOOT_|npm_(?!config_(registry|cache))|INIT_CWD)/.test(name),
);
const env = {
  ...Object.fromEntries(inherited),
  OFFSHOOT_CACHE: cacheDir(),
  OFFSHOOT_NETWORK: 'off',
};

const run = async ([program, ...words]: string[], cwd: string, more = {}) =>
  (
    await promisify(execFile)(program!, words, {
      cwd,
      env: { ...env, ...more },
      maxBuffer: 2 ** 26,
    })
  ).stdout;

/** A new project outside the checkout, with the package in it. */
async function install(name: string, source: string): Promise<string> {
  const dir = join(scratch, name);
  mkdirSync(dir);
  writeFileSync(join(dir, 'package.json'), '{"type": "module"}');
  await run(['npm', 'install', '--no-audit', '--no-fund', source], dir);
  return dir;
}

async function firstRun(dir: string, prefix: string[] = [], more = {}) {
  const settings = { OFFSHOOT_HOME: join(dir, 'home'), ...more };
  const offshoot = (...words: string[]) =>
    run([...prefix, join(dir, 'node_modules/.bin/offshoot'), ...words], dir, settings);
  onTestFinished(() => offshoot('down').then(() => undefined));
  expect(await offshoot('run', 'base', '--', 'python3', '-V')).toMatch(/^Python 3\.\d+/);
  return offshoot;
}

let tarball: string;
beforeAll(async () => {
  chmodSync(scratch, 0o755);
  const [{ filename }] = JSON.parse(
    await run(['npm', 'pack', '--json', '--pack-destination', scratch], checkoutRoot()),
  );
  tarball = join(scratch, filename);
});
afterAll(() => rmSync(scratch, { recursive: true, force: true }));

test('from the tarball it runs a sandbox, and has the SDK, its types and the console', async () => {
  const dir = await install('tarball', tarball);
  expect(existsSync(join(dir, 'node_modules/offshoot/LICENSE'))).toBe(true);
  const offshoot = await firstRun(dir);
  const variables = JSON.parse(await offshoot('env', '--json'));
  const program = `import { Offshoot } from 'offshoot';
    const offshoot = await Offshoot.connect();
    const sandbox = await offshoot.sandbox.create({ template: 'base' });
    console.log((await sandbox.exec('echo $((6 * 7))')).stdout.trim());
    await sandbox.delete();
    await offshoot.close();`;
  for (const name of ['main.js', 'typed.ts']) writeFileSync(join(dir, name), program);
  expect(await run([process.execPath, 'main.js'], dir, variables)).toBe('42\n');
  const types = ['--typeRoots', join(checkoutRoot(), 'node_modules/@types'), '--types', 'node'];
  await run(
    [
      join(checkoutRoot(), 'node_modules/.bin/tsc'),
      ...types,
      ...'--strict --noEmit --module nodenext --target esnext typed.ts'.split(' '),
    ],
    dir,
  );
  expect((await fetch(`${variables.OFFSHOOT_URL}/console/main.js`)).status).toBe(200);
});

test('from a git URL it builds itself, and runs a sandbox', async () => {
  await firstRun(await install('git', `git+file://${checkoutRoot()}`));
});

test('as an ordinary user, who cannot write to the package, it runs a sandbox', async ({
  skip,
}) => {
  skip(process.getuid!() !== 0, 'the other tests have run as an ordinary user');
  const dir = await install('user', tarball);
  const own = join(dir, 'own');
  mkdirSync(join(own, 'cache'), { recursive: true });
  // This user has no sudo, which building these may need.
  await run(
    ['cp', '-a', ...['base', 'kernel'].map((name) => join(cacheDir(), name)), join(own, 'cache')],
    dir,
  );
  await run(['chown', '-R', `${NOBODY}:${NOBODY}`, own], dir);
  // In a mount namespace of its own, the user has the access to FUSE that most machines give.
  await run(['mknod', '--mode=666', 'fuse', 'c', '10', '229'], dir);
  const withFuse = [
    'unshare',
    '--mount',
    'sh',
    '-c',
    'mount --bind fuse /dev/fuse && exec "$@"',
    'sh',
  ];
  const asNobody = [
    ...withFuse,
    'setpriv',
    `--reuid=${NOBODY}`,
    `--regid=${NOBODY}`,
    '--clear-groups',
  ];
  await firstRun(dir, asNobody, {
    HOME: own,
    OFFSHOOT_HOME: join(own, 'home'),
    OFFSHOOT_CACHE: join(own, 'cache'),
  });
});
