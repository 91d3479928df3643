import { X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { covers, readIdentity } from '@offshoot/tls';

type Name =
  | `OFFSHOOT_${'TLS_CERT' | 'TLS_KEY' | 'ADVERTISE_URL' | 'ADVERTISE_HOST' | 'NATS_URL' | 'REDIS_URL'}`
  | 'NODE_EXTRA_CA_CERTS';
type Settings = Partial<Record<Name, string>> & { OFFSHOOT_TLS_REQUIRED: boolean };
type Problem = [setting: Name, message: string];

function* plainTextProblems(settings: Settings): Generator<Problem> {
  const because = 'since OFFSHOOT_TLS_REQUIRED is set';
  if (!settings.OFFSHOOT_NATS_URL?.split(',').every((url) => url.trim().startsWith('tls://'))) {
    yield ['OFFSHOOT_NATS_URL', `must be tls://, ${because}`];
  }
  if (settings.OFFSHOOT_REDIS_URL?.startsWith('rediss://') === false) {
    yield ['OFFSHOOT_REDIS_URL', `must be rediss://, ${because}`];
  }
}

function* identityProblems(settings: Settings): Generator<Problem> {
  const { OFFSHOOT_TLS_CERT: cert, OFFSHOOT_TLS_KEY: key } = settings;
  if (!cert && !key && !settings.OFFSHOOT_TLS_REQUIRED) return;
  if (!cert || !key) {
    yield [cert ? 'OFFSHOOT_TLS_KEY' : 'OFFSHOOT_TLS_CERT', 'is needed'];
    return;
  }
  const { OFFSHOOT_ADVERTISE_URL: address = '' } = settings;
  const url = URL.canParse(address) ? new URL(address) : undefined;
  if (url?.protocol === 'http:') {
    yield ['OFFSHOOT_ADVERTISE_URL', 'must be https://, since the service has a certificate'];
  }
  try {
    const { leaf } = readIdentity(cert, key);
    const host = url?.hostname ?? settings.OFFSHOOT_ADVERTISE_HOST;
    if (host === undefined || covers(leaf, host)) return;
    const names = leaf.subjectAltName ?? leaf.subject;
    yield ['OFFSHOOT_TLS_CERT', `it is for ${names}, but the service is advertised as ${host}`];
  } catch (error) {
    yield ['OFFSHOOT_TLS_CERT', (error as Error).message];
  }
}

/** Why no other service could speak TLS with this one, or why it might speak plain text. */
export function* tlsProblems(settings: Settings): Generator<Problem> {
  yield* identityProblems(settings);
  if (!settings.OFFSHOOT_TLS_REQUIRED) return;
  yield* plainTextProblems(settings);
  const ca = settings.NODE_EXTRA_CA_CERTS;
  try {
    // Node only warns, and then trusts nobody of the cluster.
    if (ca) new X509Certificate(readFileSync(ca));
  } catch (error) {
    const { code = '' } = error as NodeJS.ErrnoException;
    yield ['NODE_EXTRA_CA_CERTS', `cannot read a PEM certificate from ${ca} (${code})`];
  }
}
