import { posix } from 'node:path';
import { OffshootError, type Image } from '@offshoot/contracts';
import type { ImageConfig } from '@offshoot/oci';

/** They travel in every message that carries the image. */
const MAX_ENV_BYTES = 128 * 1024;
const MAX_CONFIG_BYTES = 256 * 1024;

function checkSize(value: unknown, maxBytes: number, what: string): void {
  if (Buffer.byteLength(JSON.stringify(value)) > maxBytes) {
    throw new OffshootError('too_large', `${what} more than ${maxBytes / 1024} KiB`);
  }
}

/** All of an image but its disk, with Docker's meaning for each field. */
export function settingsOf(
  { config: given }: ImageConfig,
  name: string,
): Omit<Image, 'layers' | 'diskBytes' | 'manifestDigest'> {
  const variables = (given?.Env ?? []).flatMap((entry) => {
    const equals = entry.indexOf('=');
    return equals > 0 ? [[entry.slice(0, equals), entry.slice(equals + 1)] as const] : [];
  });
  const defaults = {
    ...(given?.User && { user: given.User }),
    cwd: posix.resolve('/', given?.WorkingDir ?? ''),
    env: Object.fromEntries(variables),
  };
  const orNull = (words?: string[]) => (words?.length ? words : null);
  const config = {
    entrypoint: orNull(given?.Entrypoint),
    cmd: orNull(given?.Cmd),
    shell: orNull(given?.Shell),
    labels: Object.fromEntries(
      Object.entries(given?.Labels ?? {}).map(([key, value]) => [key, value ?? '']),
    ),
    ports: Object.keys(given?.ExposedPorts ?? {}),
    onBuild: given?.OnBuild ?? [],
  };
  checkSize(defaults, MAX_ENV_BYTES, `the environment of ${name} holds`);
  checkSize(config, MAX_CONFIG_BYTES, `the labels, ports and commands of ${name} hold`);
  return { defaults, config, warmUp: [], start: null, ready: null };
}
