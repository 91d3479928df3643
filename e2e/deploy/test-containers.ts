// `npm run test:containers [-- VITEST_ARG...]`: the integration tests, with Testcontainers.
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { basename, dirname } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { makeImages, withEngine } from './engine';

const cwd = checkoutRoot();

function filesWith(pattern: string, folders: string[]): string[] {
  const search = ['-rlE', '--include=*.ts', pattern, ...folders];
  return spawnSync('grep', search, { cwd, encoding: 'utf8' }).stdout.split('\n').filter(Boolean);
}

/** The system tests that start one of the three servers, themselves or through a fixture. */
function integrationTests(): string[] {
  const starters = filesWith('\\bstart(Nats|Redis|S3)\\(', ['libs', 'services']);
  const users = starters.flatMap((path) =>
    filesWith(`/${basename(path, '.ts')}';`, [dirname(path)]),
  );
  return [...new Set([...starters, ...users])].filter((path) => path.endsWith('.system.test.ts'));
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
