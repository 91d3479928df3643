import { createHash } from 'node:crypto';
import { createReadStream, createWriteStream, readFileSync } from 'node:fs';
import { mkdir, rename, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import {
  archiveAccess,
  cacheDir,
  contentKey,
  DEBIAN_SUITE,
  ensureArtifact,
  run,
  shellWord,
} from '@offshoot/assets';
import { describeFile } from '@offshoot/blob-cache';
/* eslint-disable @nx/enforce-module-boundaries -- this image is made and kept as set-up's own are */
import { withProgress } from '../../../deploy/setup/progress';
/* eslint-enable @nx/enforce-module-boundaries */

/** What each layer installs, as one RUN of a Dockerfile would. The first is Debian's minimum. */
const LAYERS = [[], ['build-essential', 'git', 'python3'], ['clang'], ['golang-go']];

/** Runs as root in the new system. Its arguments are the packages. */
const MAKE_LAYER = `set -e
if [ $# -gt 0 ]; then apt-get install --yes --no-install-recommends "$@"; newer='-cnewer /tmp/stamp'; fi
cd /
find . -xdev -mindepth 1 \\( -path './tmp/*' -o -path './dev/*' -o -path './proc/*' -o -path './sys/*' \\
  -o -path './var/cache/apt/*' -o -path './var/lib/apt/lists/*' -o -path ./etc/resolv.conf \\
  -o -path ./etc/hostname \\) -prune -o $newer -print0 | sort -z >/tmp/names
tar --create --file /tmp/layer.tar --numeric-owner --xattrs --no-recursion --null --files-from /tmp/names
touch /tmp/stamp`;

export interface DebianImage {
  /** An OCI layout. */
  dir: string;
  /** Its gzip layers, lowest first. */
  layers: string[];
  unpackedBytes: number;
}

/** A template of real packages, over 1 GiB unpacked. It is built once, and kept in the cache. */
export async function debianImage(): Promise<DebianImage> {
  const key = contentKey(DEBIAN_SUITE, JSON.stringify(LAYERS), MAKE_LAYER);
  const dir = await ensureArtifact({
    dir: join(cacheDir(), 'bench-image', key),
    check: describe,
    build: (workDir) =>
      withProgress("building the benchmark's image", async () => {
        await bootstrap(workDir);
        await writeLayout(workDir);
      }),
  });
  return describe(dir);
}

const blobPath = (dir: string, digest: string) => join(dir, 'blobs', digest.replace(':', '/'));

function describe(dir: string): DebianImage {
  const { digests, unpackedBytes } = JSON.parse(readFileSync(join(dir, 'layers.json'), 'utf8')) as {
    digests: string[];
    unpackedBytes: number;
  };
  return { dir, layers: digests.map((digest) => blobPath(dir, digest)), unpackedBytes };
}

async function bootstrap(dir: string): Promise<void> {
  const { args, env } = await archiveAccess();
  const hooks = LAYERS.flatMap((packages, index) => [
    `chroot "$1" env -u APT_CONFIG -u TMPDIR sh -c ${shellWord(MAKE_LAYER)} layer ${packages.join(' ')}`,
    `download /tmp/layer.tar ${shellWord(join(dir, `${index}.tar`))}`,
  ]);
  await run(
    'nice',
    [
      // Node raises the limit on open files, and apt closes every number up to it.
      ...['-n', '15', 'prlimit', '--nofile=1024:', 'mmdebstrap', ...args],
      ...['--variant=apt', '--format=null', '--dpkgopt=force-unsafe-io'],
      ...hooks.map((hook) => `--customize-hook=${hook}`),
      ...[DEBIAN_SUITE, '/dev/null'],
    ],
    { cwd: '/', env },
  );
}

async function writeLayout(dir: string): Promise<void> {
  await mkdir(join(dir, 'blobs/sha256'), { recursive: true });
  const next = join(dir, 'next');
  const addNext = async (kind: string) => {
    const { digest, sizeBytes } = await describeFile(next);
    await rename(next, blobPath(dir, digest));
    return { mediaType: `application/vnd.oci.image.${kind}`, digest, size: sizeBytes };
  };
  const addJson = (kind: string, value: object) =>
    writeFile(next, JSON.stringify(value)).then(() => addNext(`${kind}.v1+json`));

  const [layers, diffIds] = [[], []] as [Awaited<ReturnType<typeof addNext>>[], string[]];
  let unpackedBytes = 0;
  for (const index of LAYERS.keys()) {
    const tar = join(dir, `${index}.tar`);
    const hash = createHash('sha256');
    const source = createReadStream(tar, { highWaterMark: 2 ** 20 });
    source.on('data', (piece) => hash.update(piece));
    await pipeline(source, createGzip({ chunkSize: 2 ** 20 }), createWriteStream(next));
    diffIds.push(`sha256:${hash.digest('hex')}`);
    layers.push(await addNext('layer.v1.tar+gzip'));
    unpackedBytes += (await stat(tar)).size;
    await rm(tar);
  }
  const config = await addJson('config', {
    architecture: 'amd64',
    os: 'linux',
    config: { Env: ['PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'] },
    rootfs: { type: 'layers', diff_ids: diffIds },
  });
  const mediaType = 'application/vnd.oci.image.manifest.v1+json';
  const manifest = await addJson('manifest', { schemaVersion: 2, mediaType, config, layers });
  const files = {
    'oci-layout': { imageLayoutVersion: '1.0.0' },
    'index.json': { schemaVersion: 2, manifests: [manifest] },
    'layers.json': { digests: layers.map(({ digest }) => digest), unpackedBytes },
  };
  for (const [name, value] of Object.entries(files)) {
    await writeFile(join(dir, name), JSON.stringify(value));
  }
}
