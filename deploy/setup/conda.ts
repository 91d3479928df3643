import { existsSync } from 'node:fs';
import { chmod, copyFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { ensureArtifact, findProgram, run, testProgramDir } from '@offshoot/assets';
import { withProgress } from './progress';

/** Programs that tests need and Debian lacks, with their packages. Each is one whole file. */
const PACKAGES = {
  minio: 'minio-server',
  'docker-compose': 'docker-compose',
  etcd: 'etcd',
  'kube-apiserver': 'kubernetes-server',
  kubectl: 'kubernetes-client',
};

type Name = keyof typeof PACKAGES;

/** Throws unless the program is there or can be installed, so that set-up can say so at once. */
export function checkCondaProgram(name: Name): void {
  if (findProgram(name) ?? findProgram('micromamba')) return;
  throw new Error(
    `the tests need ${name}, which Debian lacks. Put \`${name}\` on PATH, or else ` +
      `\`micromamba\`, with which set-up installs conda-forge's ${PACKAGES[name]}`,
  );
}

/** Finds a program, or installs conda-forge's build into the cache. Returns its path. */
export async function ensureCondaProgram(name: Name): Promise<string> {
  const found = findProgram(name);
  if (found) return found;
  checkCondaProgram(name);
  const dir = await ensureArtifact({
    dir: testProgramDir(name),
    check(built) {
      if (!existsSync(join(built, name))) throw new Error(`${name} is missing`);
    },
    build: (workDir) =>
      withProgress(`installing conda-forge's ${PACKAGES[name]}`, async () => {
        const prefix = join(workDir, 'prefix');
        await run('micromamba', [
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
