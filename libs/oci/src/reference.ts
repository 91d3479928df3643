import { OffshootError } from '@offshoot/contracts';

export const DOCKER_HUB = 'docker.io';
const HUB_ALIASES = new Set(['index.docker.io', 'registry-1.docker.io', 'registry.hub.docker.com']);
const MAX_REFERENCE_LENGTH = 512;
const MAX_NAME_LENGTH = 255;

const LABEL = '[a-z0-9](?:[a-z0-9-]*[a-z0-9])?';
const HOST = new RegExp(`^(?:${LABEL}(?:\\.${LABEL})*|\\[[0-9a-f:.]+\\])(?::\\d{1,5})?$`);
const COMPONENT = /^[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*$/;
const TAG = /^\w[\w.-]{0,127}$/;

export interface Reference {
  /** A host in lower case, with its port if it has one. */
  registry: string;
  repository: string;
  /** `latest` if neither a tag nor a digest was given. A digest decides over a tag. */
  tag?: string;
  digest?: string;
  /** The same for every spelling, such as `docker.io/library/python:3.12`. */
  canonical: string;
}

/** The registry that a key of Docker's config file or of `auths` means. It may be a whole URL. */
export function registryName(key: string): string {
  const host =
    key
      .trim()
      .toLowerCase()
      .replace(/^https?:\/\//, '')
      .split('/')[0] ?? '';
  return HUB_ALIASES.has(host) ? DOCKER_HUB : host;
}

/** Reads `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]` by Docker's rules, or throws `invalid_request`. */
export function parseReference(text: string): Reference {
  const refuse = (why: string): never => {
    // What precedes an "@" in a mistaken reference may be a password.
    const shown = text.slice(0, MAX_REFERENCE_LENGTH).replace(/^.*@(?=.*\/)/s, '…@');
    throw new OffshootError(
      'invalid_request',
      `${JSON.stringify(shown)} is not an image reference: ${why}`,
    );
  };
  if (text.length > MAX_REFERENCE_LENGTH) refuse(`it is over ${MAX_REFERENCE_LENGTH} characters`);
  if (/@.*\//s.test(text)) refuse('credentials cannot be part of it');
  if (/^(oci|oci-archive|docker-archive):(?!\d+\/)[^/]*\//.test(text)) {
    refuse('pull a local image with `offshoot template pull`, which uploads it');
  }
  const bare = text.replace(/^docker:\/\//, '');
  if (bare.includes('://')) refuse('leave out the scheme');

  const [named = '', digest, extra] = bare.split('@');
  if (extra !== undefined || (digest !== undefined && !/^sha256:[0-9a-f]{64}$/.test(digest))) {
    refuse('a digest must be "sha256:" and 64 hex digits');
  }
  const colon = named.lastIndexOf(':');
  const tagged = colon > named.lastIndexOf('/');
  const tag = tagged ? named.slice(colon + 1) : digest ? undefined : 'latest';
  if (tag !== undefined && !TAG.test(tag)) {
    refuse('a tag must be 1 to 128 letters, digits, ".", "_" or "-"');
  }

  const parts = (tagged ? named.slice(0, colon) : named).split('/');
  const first = parts[0] ?? '';
  const hasHost = parts.length > 1 && (/[.:A-Z]/.test(first) || first === 'localhost');
  const registry = hasHost ? registryName(first) : DOCKER_HUB;
  if (!HOST.test(registry) || /\s/.test(first) || !URL.canParse(`https://${registry}`)) {
    refuse('it does not begin with a valid host or repository');
  }
  const path = hasHost ? parts.slice(1) : parts;
  if (!path.every((part) => COMPONENT.test(part))) {
    refuse('a repository must be lower-case letters and digits, joined by "/", ".", "_" or "-"');
  }
  const repository = (
    registry === DOCKER_HUB && path.length === 1 ? ['library', ...path] : path
  ).join('/');
  if (repository.length > MAX_NAME_LENGTH) refuse(`its name is over ${MAX_NAME_LENGTH} characters`);

  const canonical = `${registry}/${repository}${digest ? `@${digest}` : `:${tag}`}`;
  return { registry, repository, ...(tag && { tag }), ...(digest && { digest }), canonical };
}
