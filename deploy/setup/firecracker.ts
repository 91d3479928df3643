import { existsSync } from 'node:fs';
import { chmod, readFile, rename, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { extract } from 'tar';
import {
  contentKey,
  ensureArtifact,
  fileDigest,
  locateFirecracker,
  run,
  type Assets,
  type FirecrackerInstall,
} from '@offshoot/assets';

export const FIRECRACKER_VERSION = '1.16.1';
export const OFFICIAL_RELEASES =
  'https://github.com/firecracker-microvm/firecracker/releases/download';

const SUFFIX = `v${FIRECRACKER_VERSION}-x86_64`;
const ARCHIVE = `firecracker-${SUFFIX}.tgz`;
const PROGRAMS = ['firecracker', 'jailer'];
const RETRY_AFTER_MS = 24 * 3600_000;
const ARCHIVE_LIMIT_BYTES = 256 * 1024 * 1024;
const CHECKSUM_LIMIT_BYTES = 4096;

export type FirecrackerOutcome = Pick<Assets, 'firecracker' | 'firecrackerAbsence'>;

export interface FirecrackerRequest {
  cache: string;
  /** Holds `vVERSION/ARCHIVE` and `vVERSION/ARCHIVE.sha256.txt`. */
  releasesUrl: string;
  /** Download even if that failed less than a day ago. */
  retry: boolean;
  /** Wraps the download, if one happens. */
  onDownload?: (download: () => Promise<void>) => Promise<void>;
}

/** The pinned release, if an earlier set-up downloaded it. */
export function cachedFirecracker(cache: string): FirecrackerInstall | null {
  const dir = releaseDir(cache);
  if (!PROGRAMS.every((name) => existsSync(join(dir, name)))) return null;
  return {
    binary: join(dir, 'firecracker'),
    jailer: join(dir, 'jailer'),
    version: FIRECRACKER_VERSION,
  };
}

/** Downloads the pinned release. Offshoot runs without it, so a failure is only a reason. */
export async function ensureFirecracker(request: FirecrackerRequest): Promise<FirecrackerOutcome> {
  const { cache, releasesUrl, retry, onDownload = (work) => work() } = request;
  const failureNote = join(cache, 'firecracker', `.failed-${contentKey(releasesUrl, SUFFIX)}`);
  if (!retry && !cachedFirecracker(cache)) {
    const reason = await recentFailure(failureNote);
    if (reason) return { firecracker: null, firecrackerAbsence: reason };
  }
  try {
    await ensureArtifact({
      dir: releaseDir(cache),
      build: (workDir) => onDownload(() => download(releasesUrl, workDir)),
      check: () => {
        if (!cachedFirecracker(cache)) throw new Error('a program is missing');
      },
    });
  } catch (error) {
    const reason = (error as Error).message.replaceAll('\n', ': ');
    await writeFile(failureNote, reason);
    return { firecracker: null, firecrackerAbsence: reason };
  }
  return { firecracker: cachedFirecracker(cache), firecrackerAbsence: null };
}

/** Releases are kept by version, since a snapshot may load only in the one that made it. */
function releaseDir(cache: string): string {
  return join(cache, 'firecracker', `v${FIRECRACKER_VERSION}`);
}

async function recentFailure(note: string): Promise<string | null> {
  if (!existsSync(note)) return null;
  const ageMs = Math.abs(Date.now() - (await stat(note)).mtimeMs);
  return ageMs < RETRY_AFTER_MS ? readFile(note, 'utf8') : null;
}

async function download(releasesUrl: string, workDir: string): Promise<void> {
  const url = `${releasesUrl.replace(/\/+$/, '')}/v${FIRECRACKER_VERSION}/${ARCHIVE}`;
  const archive = join(workDir, ARCHIVE);
  const checksumFile = `${archive}.sha256.txt`;
  await fetchFile(`${url}.sha256.txt`, checksumFile, CHECKSUM_LIMIT_BYTES);
  const [published = '', name] = (await readFile(checksumFile, 'utf8')).trim().split(/\s+\*?/);
  if (!/^[0-9a-f]{64}$/.test(published) || name !== ARCHIVE) {
    throw new Error(`${ARCHIVE}.sha256.txt is not a checksum of ${ARCHIVE}`);
  }
  await fetchFile(url, archive, ARCHIVE_LIMIT_BYTES);
  if ((await fileDigest(archive)) !== `sha256:${published}`) {
    throw new Error(`${ARCHIVE} does not match its published checksum`);
  }

  const members = PROGRAMS.map((program) => `release-${SUFFIX}/${program}-${SUFFIX}`);
  await extract({
    file: archive,
    cwd: workDir,
    strip: 1,
    strict: true,
    preserveOwner: false,
    filter: (path, entry) => members.includes(path) && 'type' in entry && entry.type === 'File',
  });
  await rm(archive);
  for (const program of PROGRAMS) {
    const extracted = join(workDir, `${program}-${SUFFIX}`);
    if (!existsSync(extracted)) throw new Error(`${ARCHIVE} holds no ${program}`);
    await chmod(extracted, 0o755);
    await rename(extracted, join(workDir, program));
  }
  const { version } = locateFirecracker(workDir);
  if (version !== FIRECRACKER_VERSION) throw new Error(`${ARCHIVE} holds v${version}`);
}

/** curl, unlike Node's fetch, follows the machine's proxy and certificate settings. */
async function fetchFile(url: string, path: string, limitBytes: number): Promise<void> {
  await run('curl', [
    ...['--fail', '--silent', '--show-error', '--location', '--globoff'],
    ...['--proto-redir', url.startsWith('https:') ? '=https' : '=http,https'],
    ...['--connect-timeout', '5', '--speed-limit', '1000', '--speed-time', '20'],
    ...['--max-time', '900', '--max-filesize', `${limitBytes}`],
    ...['--output', path, '--url', url],
  ]);
}
