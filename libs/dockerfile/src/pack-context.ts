import { createHash } from 'node:crypto';
import { open, readFile, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { hasCode, MAX_DOCKERFILE_BYTES } from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';
import { ContextTar } from './context-tar';
import { IgnoreRules } from './ignore';
import { parseDockerfile } from './parse';
import { planBuild, type Plan, type PlanOptions } from './plan';
import { refusal } from './refusal';
import { decodeText } from './text-file';

export interface PackedContext {
  /** The Dockerfile's text. */
  dockerfile: string;
  /** The rules that were applied. The request must carry them, or the context's own apply too. */
  dockerignore: string;
  digest: string;
  sizeBytes: number;
  files: number;
  /** The hosts that FROM and `--from` may name. */
  registries: string[];
}

export interface PackOptions extends PlanOptions {
  /** The Dockerfile's path. The default is `Dockerfile` in the folder. */
  dockerfile?: string;
  out: string;
}

/** The first of these files that exists. */
async function readFirst(paths: string[]): Promise<{ path: string; text: string } | null> {
  for (const path of paths) {
    const stats = await stat(path).catch((error: NodeJS.ErrnoException) => {
      if (error.code === 'ENOENT') return null;
      throw error;
    });
    if (!stats) continue;
    if (stats.isDirectory()) throw refusal(`${path} is a folder`);
    if (stats.size > MAX_DOCKERFILE_BYTES) {
      throw refusal(`${path} holds more than ${MAX_DOCKERFILE_BYTES / 1024} KiB`);
    }
    return { path, text: decodeText(path, await readFile(path)) };
  }
  return null;
}

/** It is never pulled, so it is no reason to send the user's Docker Hub login. */
const BUILT_IN = /^base(:[^/]*)?$/;

function registriesOf({ stages }: Plan): string[] {
  const origins = stages.flatMap(({ base, origins }) => [base, ...origins.values()]);
  const hosts = origins.flatMap((origin) => {
    try {
      if (origin.kind !== 'image' || BUILT_IN.test(origin.name)) return [];
      return [parseReference(origin.name).registry];
    } catch (error) {
      // Then it can only be a template's name.
      if (hasCode(error, 'invalid_request')) return [];
      throw error;
    }
  });
  return [...new Set(hosts)];
}

async function writeTar(dir: string, rules: IgnoreRules, out: string) {
  const file = await open(out, 'w', 0o600);
  try {
    const tar = new ContextTar(dir, rules, await file.stat());
    const hash = createHash('sha256');
    let sizeBytes = 0;
    async function* measured() {
      for await (const bytes of tar.bytes()) {
        hash.update(bytes);
        sizeBytes += bytes.length;
        yield bytes;
      }
    }
    await pipeline(measured, file.createWriteStream({ highWaterMark: 2 ** 20 }));
    return { digest: `sha256:${hash.digest('hex')}`, sizeBytes, files: tar.files };
  } catch (error) {
    await rm(out, { force: true });
    throw error;
  } finally {
    await file.close();
  }
}

async function pack(dir: string, options: PackOptions): Promise<PackedContext> {
  if (!(await stat(dir)).isDirectory()) throw refusal(`${dir} is not a folder`);
  const usual = ['Dockerfile', 'dockerfile'].map((name) => join(dir, name));
  const paths = options.dockerfile === undefined ? usual : [options.dockerfile];
  const dockerfile = await readFirst(paths);
  if (!dockerfile) throw refusal(`there is no Dockerfile at ${paths[0]}`);
  const plan = planBuild(parseDockerfile(dockerfile.text), options);

  const ignore = await readFirst([`${dockerfile.path}.dockerignore`, join(dir, '.dockerignore')]);
  const dockerignore = ignore?.text ?? '';
  const tar = await writeTar(dir, new IgnoreRules(dockerignore, ignore?.path), options.out);
  return { dockerfile: dockerfile.text, dockerignore, ...tar, registries: registriesOf(plan) };
}

/**
 * Writes a folder, less what its `.dockerignore` names, as the tar that a build takes. A Dockerfile
 * that cannot be built is refused first. A failure leaves no file.
 */
export async function packContext(dir: string, options: PackOptions): Promise<PackedContext> {
  try {
    return await pack(dir, options);
  } catch (error) {
    const { syscall, message } = error as NodeJS.ErrnoException;
    throw syscall ? refusal(`cannot pack ${dir}: ${message}`) : error;
  }
}
