// `npm run test:containers [-- VITEST_ARG...]`: the integration tests, with Testcontainers.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { basename } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { makeImages, withEngine } from './engine';

const cwd = checkoutRoot();

function filesWith(pattern: string): string[] {
  const search = ['-rlE', '--include=*.ts', pattern, 'libs', 'services', 'e2e'];
  return execFileSync('grep', search, { cwd }).toString().trim().split('\n');
}

/** The system tests that start one of the three servers, themselves or through a fixture. */
function integrationTests(): string[] {
  const starts = '\\bstart(Nats|Redis|S3)\\(';
  const fixtures = filesWith(starts).map((path) => `/${basename(path, '.ts')}';`);
  const own = fixtures.filter((name) => name.startsWith('/test-'));
  return filesWith([starts, ...own].join('|')).filter((path) => path.endsWith('.system.test.ts'));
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
