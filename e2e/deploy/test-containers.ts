// `npm run test:containers [-- VITEST_ARG...]`: the integration tests, with Testcontainers.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { checkoutRoot } from '@offshoot/assets';
import { makeImages, withEngine } from './engine';

const cwd = checkoutRoot();

function integrationTests(): string[] {
  const search = ['-rlE', '--include=*.test.ts', '\\bstart(Nats|Redis|S3)\\b'];
  const found = execFileSync('grep', [...search, 'libs', 'services', 'e2e'], { cwd });
  return found.toString().trim().split('\n');
}

await withEngine(async (engine) => {
  const images = await makeImages(engine, 'servers');
  const chosen = process.argv.length > 2 ? process.argv.slice(2) : integrationTests();
  const tests = spawn(...engine.beside(['node_modules/.bin/vitest', 'run', ...chosen]), {
    cwd,
    stdio: 'inherit',
    env: { ...images, ...engine.env, OFFSHOOT_TEST_SERVERS: 'containers' },
  });
  const [code] = (await once(tests, 'exit')) as [number | null];
  process.exitCode = code ?? 1;
});
