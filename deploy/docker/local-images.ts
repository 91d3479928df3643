// Usage: tsx deploy/docker/local-images.ts [servers|all]
// Makes images from this machine's programs, for a Docker engine that reaches no registry. Prints
// the variables that name them, as Compose's .env file and the tests take them.
import { mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import {
  archiveAccess,
  cacheDir,
  checkoutRoot,
  contentKey,
  DEBIAN_SUITE,
  ensureArtifact,
  run,
  shellWord,
  succeeds,
} from '@offshoot/assets';
import { findProgram } from '@offshoot/testing';
import { ensureCondaProgram } from '../setup/conda';
import { ensureJaeger } from '../setup/jaeger';
import { say, withProgress } from '../setup/progress';
import { gatherPrograms } from './program-root';

const PATH = 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

function installed(name: string): string {
  const path = findProgram(name);
  if (path) return path;
  throw new Error(`${name} is missing: run \`npm run setup -- --tests\``);
}

/** Imports the archive that `make` returns, unless the engine has an image of this key. */
async function imageOf(name: string, key: string, changes: string[], make: () => Promise<string>) {
  const image = `offshoot-local/${name}:${contentKey(key, ...changes)}`;
  if (await succeeds('docker', ['image', 'inspect', image])) return image;
  const options = [PATH, ...changes].flatMap((change) => ['--change', change]);
  await withProgress(`making ${image}`, async () =>
    run('docker', ['import', ...options, await make(), image]),
  );
  return image;
}

/** Like an Alpine image: these programs, and BusyBox for health checks. */
async function serverImage(name: string, programs: string[], changes: string[] = []) {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-image-'));
  try {
    const key = (await run('stat', ['-Lc', '%n %s %Y', ...programs])).toString();
    return await imageOf(name, key, changes, async () => {
      await gatherPrograms(join(dir, 'root'), installed('busybox'), programs);
      await run('tar', ['-cf', 'root.tar', '--owner=0', '--group=0', '-C', 'root', '.'], {
        cwd: dir,
      });
      return join(dir, 'root.tar');
    });
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

/** Debian with the product's packages, and this machine's Node.js. */
async function baseImage(): Promise<string> {
  const list = await readFile(join(checkoutRoot(), 'deploy/docker/packages.txt'), 'utf8');
  const packages = [...(list.match(/^[a-z]\S*/gm) ?? []), 'libstdc++6'].join(',');
  const key = contentKey(packages, DEBIAN_SUITE, process.version);
  return imageOf('base', key, [], async () => {
    const dir = await ensureArtifact({
      dir: join(cacheDir(), 'container-base', key),
      async build(workDir) {
        const { args, env } = await archiveAccess();
        const command = [
          ...['--nofile=1024:', 'mmdebstrap', ...args, '--variant=apt', `--include=${packages}`],
          `--customize-hook=upload ${shellWord(process.execPath)} /usr/local/bin/node`,
          '--customize-hook=chmod 755 "$1/usr/local/bin/node"',
          // Debian's package is the only Node.js that needs libraries beyond these.
          '--customize-hook=chroot "$1" /usr/local/bin/node --version',
          ...[DEBIAN_SUITE, join(workDir, 'root.tar')],
        ];
        await run('prlimit', command, { cwd: '/', env });
      },
    });
    return join(dir, 'root.tar');
  });
}

async function makeImages(which: string): Promise<Record<string, string>> {
  if (!['servers', 'all'].includes(which)) throw new Error('the choices are servers and all');
  const nats = installed('nats-server');
  const isOld = /v2\.9\./.test((await run(nats, ['--version'])).toString());
  const servers = {
    NATS_IMAGE: await serverImage('nats', [nats]),
    NATS_CONFIG: isOld ? 'server-2.9.conf' : 'server.conf',
    REDIS_IMAGE: await serverImage('redis', ['redis-server', 'redis-cli'].map(installed)),
    S3_IMAGE: await serverImage('s3', [await ensureCondaProgram('minio'), installed('curl')]),
  };
  if (which === 'servers') return servers;
  await run(process.execPath, ['--import', 'tsx', 'deploy/docker/stage.ts'], {
    cwd: checkoutRoot(),
  });
  const product = { BASE_IMAGE: await baseImage(), BUILD_TARGET: 'prebuilt' };
  const jaeger = ['ENV JAEGER_LISTEN_HOST=0.0.0.0', 'ENTRYPOINT ["jaeger"]'];
  const TRACES_IMAGE = await serverImage('traces', [await ensureJaeger()], jaeger);
  return { ...servers, ...product, TRACES_IMAGE };
}

try {
  const variables = await makeImages(process.argv[2] ?? 'all');
  for (const [name, value] of Object.entries(variables)) console.log(`${name}=${value}`);
} catch (error) {
  say((error as Error).message);
  process.exitCode = 1;
}
