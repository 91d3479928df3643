// The second half of `npm pack`. package.json's "files" names what this makes.
import { readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  checkoutRoot,
  contentKey,
  fileDigest,
  PACKAGE_STAMP,
  releaseBinary,
} from '@offshoot/assets';
import { buildSdk } from '../build/sdk';
import { ensureBundles } from '../setup/bundle';
import { compile } from '../setup/compile';
import { withProgress } from '../setup/progress';

const root = checkoutRoot();
const dist = join(root, 'dist');
// An earlier build may have left files under other names.
for (const name of ['console', 'sdk', 'bundles.stamp'])
  rmSync(join(dist, name), { recursive: true, force: true });
await Promise.all([
  compile(),
  withProgress('bundling the services and the SDK', () =>
    ensureBundles(root).then(() => buildSdk(join(dist, 'sdk'))),
  ),
]);

const bundles = readdirSync(dist).filter((name) => name.endsWith('.js'));
const built = [releaseBinary('guest-agent'), ...bundles.map((name) => join(dist, name))];
writeFileSync(join(root, PACKAGE_STAMP), contentKey(...(await Promise.all(built.map(fileDigest)))));
