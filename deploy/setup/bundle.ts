import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { contentKey, run } from '@offshoot/assets';

const SOURCE_FOLDERS = ['libs', 'services', 'deploy/build', 'deploy/setup'];
const SOURCE_FILES = ['package.json', 'package-lock.json', 'tsconfig.base.json'];

/** Bundles the CLI and the services, unless neither they nor the bundles have changed since. */
export async function ensureBundles(root: string): Promise<void> {
  const stamp = join(root, 'dist/bundles.stamp');
  // Taken first, so that an edit made during the build is bundled next time.
  const sources = fingerprint([
    ...SOURCE_FILES.map((name) => join(root, name)),
    ...SOURCE_FOLDERS.flatMap((name) =>
      filesIn(join(root, name), /(?<!\.test)\.(tsx?|json|css|html)$/),
    ),
  ]);
  const state = () => `${sources} ${fingerprint(filesIn(join(root, 'dist'), /\.js$/))}\n`;
  if (existsSync(stamp) && readFileSync(stamp, 'utf8') === state()) return;
  await run(process.execPath, ['--import', 'tsx', 'deploy/build/main.ts'], { cwd: root });
  writeFileSync(stamp, state());
}

function filesIn(dir: string, pattern: RegExp): string[] {
  const names = readdirSync(dir, { recursive: true, encoding: 'utf8' });
  return names.filter((name) => pattern.test(name)).map((name) => join(dir, name));
}

/** The change time moves with every write, and no tool can set it back. */
function fingerprint(paths: string[]): string {
  return contentKey(...paths.sort().map((path) => `${path} ${statSync(path).ctimeMs}`));
}
