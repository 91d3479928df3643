import { createHash } from 'node:crypto';
import { createReadStream, existsSync } from 'node:fs';
import { chmod, mkdir, mkdtemp, open, readdir, readFile, rename, rm } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { run, succeeds } from './run';

export interface ArtifactSpec {
  /** Where the finished artifact lives. Its last part is the key. */
  dir: string;
  /** Fills an empty folder, which then becomes `dir`. */
  build: (workDir: string) => Promise<void>;
  /** Throws if a finished artifact has been damaged since, which has it built anew. */
  check?: (dir: string) => unknown;
  /** Called if another process is building it. By default that is said on stderr. */
  onWait?: () => void;
  /** Ends that wait. */
  signal?: AbortSignal;
}

/**
 * Builds a folder of the cache unless it is there. It appears whole or not at all, and of several
 * processes that want it at once, one builds it.
 */
export async function ensureArtifact(spec: ArtifactSpec): Promise<string> {
  const { dir, build, onWait, signal } = spec;
  if (isSound(spec)) return dir;
  const parent = dirname(dir);
  await mkdir(parent, { recursive: true });

  // The lock belongs to the open file, so it outlives `flock` and cannot outlive this process.
  const lock = await open(join(parent, `.${basename(dir)}.lock`), 'a');
  try {
    if (!(await succeeds('flock', ['--nonblock', '3'], { fd3: lock.fd }))) {
      if (onWait) onWait();
      else process.stderr.write(`set-up: waiting for another process, which is making ${dir}\n`);
      await run('flock', ['3'], { fd3: lock.fd, signal });
    }
    if (isSound(spec)) return dir;

    const workPrefix = `.${basename(dir)}.work-`;
    const leftovers = (await readdir(parent)).filter((name) => name.startsWith(workPrefix));
    for (const name of [...leftovers, basename(dir)]) {
      await rm(join(parent, name), { recursive: true, force: true });
    }
    const workDir = await mkdtemp(join(parent, workPrefix));
    try {
      await build(workDir);
      await chmod(workDir, 0o755);
      await run('sync', ['--file-system', workDir]);
      await rename(workDir, dir);
    } finally {
      await rm(workDir, { recursive: true, force: true });
    }
    return dir;
  } finally {
    await lock.close();
  }
}

function isSound({ dir, check }: ArtifactSpec): boolean {
  if (!existsSync(dir)) return false;
  try {
    check?.(dir);
    return true;
  } catch {
    // Whatever the damage, the cure is the same.
    return false;
  }
}

/** A short name for exactly these inputs, in this order. */
export function contentKey(...inputs: (string | Buffer)[]): string {
  const hash = createHash('sha256');
  for (const input of inputs) hash.update(`${Buffer.byteLength(input)}:`).update(input);
  return hash.digest('hex').slice(0, 16);
}

/** The content key of the files in a recipe's folder. */
export async function recipeKey(dir: string): Promise<string> {
  const names = (await readdir(dir)).sort();
  const files = await Promise.all(names.map((name) => readFile(join(dir, name))));
  return contentKey(...names, ...files);
}

/** A file's digest, as `sha256:HEX`. */
export async function fileDigest(path: string): Promise<string> {
  const hash = createHash('sha256');
  for await (const chunk of createReadStream(path)) hash.update(chunk as Buffer);
  return `sha256:${hash.digest('hex')}`;
}
