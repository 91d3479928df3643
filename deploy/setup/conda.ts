import { existsSync } from 'node:fs';
import { chmod, copyFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { findProgram, testProgramDir } from '@offshoot/testing';
import { ensureArtifact } from './artifact';
import { withProgress } from './progress';
import { run } from './run';

/** Programs that tests need and Debian lacks, with their packages. Each is one whole file. */
const PACKAGES = {
  minio: 'minio-server',
  'docker-compose': 'docker-compose',
};

/** Finds a program, or installs conda-forge's build into the cache. Returns its path. */
export async function ensureCondaProgram(name: keyof typeof PACKAGES): Promise<string> {
  const found = findProgram(name);
  if (found) return found;
  const micromamba = findProgram('micromamba');
  if (!micromamba) {
    throw new Error(
      `the tests need ${name}. Put it on PATH, or install micromamba, with which set-up ` +
        `takes conda-forge's ${PACKAGES[name]}`,
    );
  }
  const dir = await ensureArtifact({
    dir: testProgramDir(name),
    check(built) {
      if (!existsSync(join(built, name))) throw new Error(`${name} is missing`);
    },
    build: (workDir) =>
      withProgress(`installing conda-forge's ${PACKAGES[name]}`, async () => {
        const prefix = join(workDir, 'prefix');
        await run(micromamba, [
          ...['create', '--yes', '--quiet', '--no-deps', '--prefix', prefix],
          ...['--override-channels', '--channel', 'conda-forge', PACKAGES[name]],
        ]);
        await copyFile(join(prefix, 'bin', name), join(workDir, name));
        await chmod(join(workDir, name), 0o755);
        await rm(prefix, { recursive: true });
      }),
  });
  return join(dir, name);
}
