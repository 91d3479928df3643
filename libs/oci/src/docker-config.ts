import { execFile } from 'node:child_process';
import { readFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { OffshootError, type RegistryAuth } from '@offshoot/contracts';
import * as z from 'zod';
import { parseJson } from './json';
import { DOCKER_HUB, registryName } from './reference';

const HELPER_TIMEOUT_MS = 30_000;
const MAX_HELPER_OUTPUT_BYTES = 256 * 1024;
/** The name under which `docker login` files Docker Hub. */
const HUB_SERVER = 'https://index.docker.io/v1/';

const optionalText = z.string().nullish();
const authEntry = z.object({
  auth: optionalText,
  username: optionalText,
  password: optionalText,
  identitytoken: optionalText,
});
const configFile = z.object({
  auths: z.record(z.string(), authEntry.nullable()).nullish(),
  credsStore: optionalText,
  credHelpers: z.record(z.string(), z.string()).nullish(),
});
const helperAnswer = z.object({ Username: optionalText, Secret: optionalText });

/** The entry for `registry`. One that is spelled exactly so wins over URLs and aliases. */
export function entryFor<T>(
  entries: Record<string, T> | null | undefined,
  registry: string,
): [string, T] | undefined {
  const matches = Object.entries(entries ?? {}).filter(([key]) => registryName(key) === registry);
  return matches.find(([key]) => key === serverName(registry)) ?? matches[0];
}

const serverName = (registry: string) => (registry === DOCKER_HUB ? HUB_SERVER : registry);

/**
 * What `docker login` saved for a registry, in the config file or with a credential helper. A file
 * or helper that is broken is an error, which never quotes either's content.
 */
export async function dockerAuth(
  registry: string,
  env: NodeJS.ProcessEnv,
  helperTimeoutMs = HELPER_TIMEOUT_MS,
): Promise<RegistryAuth | undefined> {
  const name = registryName(registry);
  const path = join(env.DOCKER_CONFIG || join(env.HOME || homedir(), '.docker'), 'config.json');
  const bytes = await readFile(path).catch(({ code }: NodeJS.ErrnoException) => {
    if (code === 'ENOENT' || code === 'ENOTDIR') return Buffer.alloc(0);
    throw new OffshootError('invalid_request', `${path} cannot be read (${code})`);
  });
  if (bytes.toString().trim() === '') return undefined;
  const config = parseJson(bytes, configFile, path, 'invalid_request');

  const [key, entry] = entryFor(config.auths, name) ?? [];
  // An empty name in credHelpers exempts its registry from credsStore.
  const helper = entryFor(config.credHelpers, name)?.[1] ?? config.credsStore;
  const kept = helper && (await askHelper(helper, key ?? serverName(name), env, helperTimeoutMs));
  return kept || (entry ? fromEntry(entry, `the entry for ${name} in ${path}`) : undefined);
}

function fromEntry(entry: z.infer<typeof authEntry>, what: string): RegistryAuth | undefined {
  if (entry.identitytoken) return { identityToken: entry.identitytoken };
  if (entry.auth) {
    const pair = Buffer.from(entry.auth, 'base64').toString();
    const colon = pair.indexOf(':');
    if (colon < 0 || !/^[\w+/=\s-]+$/.test(entry.auth)) {
      throw new OffshootError('invalid_request', `${what} is not USER:PASSWORD in base64`);
    }
    // `echo USER:PASSWORD | base64` leaves a line end.
    return {
      username: pair.slice(0, colon),
      password: pair.slice(colon + 1).replace(/\r?\n$/, ''),
    };
  }
  return entry.username ? { username: entry.username, password: entry.password ?? '' } : undefined;
}

async function askHelper(
  helper: string,
  server: string,
  env: NodeJS.ProcessEnv,
  timeoutMs: number,
): Promise<RegistryAuth | undefined> {
  const program = `docker-credential-${helper}`;
  if (helper.includes('/')) {
    throw new OffshootError(
      'invalid_request',
      `${JSON.stringify(helper)} cannot name a credential helper`,
    );
  }
  const output = await new Promise<Buffer | null>((resolve, reject) => {
    const options = { env, timeout: timeoutMs, maxBuffer: MAX_HELPER_OUTPUT_BYTES };
    const child = execFile(
      program,
      ['get'],
      { ...options, encoding: 'buffer', killSignal: 'SIGKILL' },
      (error, stdout) => {
        if (!error) return resolve(stdout);
        if (/credentials not found/i.test(stdout.toString())) return resolve(null);
        const why =
          error.code === 'ENOENT'
            ? 'is not on the PATH'
            : error.killed
              ? `did not answer in ${timeoutMs / 1000} s`
              : `failed (${error.code ?? error.signal}); run \`echo ${server} | ${program} get\` to see why`;
        reject(new OffshootError('permission_denied', `the credential helper ${program} ${why}`));
      },
    );
    // A helper may exit without reading, and its exit status then tells the rest.
    child.stdin?.on('error', () => undefined).end(server);
  });
  if (!output) return undefined;
  const { Username, Secret } = parseJson(
    output,
    helperAnswer,
    `the answer of ${program}`,
    'permission_denied',
  );
  if (!Secret) return undefined;
  return Username === '<token>'
    ? { identityToken: Secret }
    : { username: Username ?? '', password: Secret };
}
