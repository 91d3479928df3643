// `npm run pack:sdk [-- DIR]`: makes the SDK alone an npm tarball, in dist/ or DIR, and prints its path.
import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { buildSdk, ownManifest } from './sdk';

const destination = resolve(
  process.env.INIT_CWD ?? '.',
  process.argv[2] ?? join(checkoutRoot(), 'dist'),
);
const { dependencies, engines, license, version } = ownManifest;
const manifest = {
  name: '@offshoot/sdk',
  version,
  license,
  type: 'module',
  engines,
  dependencies,
  description: 'The client of Offshoot, self-hosted microVM sandboxes for AI agents',
  exports: { types: './types/sdk/src/index.d.ts', default: './index.js' },
};

const staged = mkdtempSync(join(tmpdir(), 'offshoot-sdk-'));
try {
  await buildSdk(staged);
  writeFileSync(join(staged, 'package.json'), `${JSON.stringify(manifest, null, 2)}\n`);
  mkdirSync(destination, { recursive: true });
  const pack = ['pack', '--json', '--pack-destination', destination];
  const [{ filename }] = JSON.parse(
    execFileSync('npm', pack, { cwd: staged, encoding: 'utf8' }),
  ) as [{ filename: string }];
  console.log(join(destination, filename));
} finally {
  rmSync(staged, { recursive: true, force: true });
}
