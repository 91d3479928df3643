import { createPrivateKey, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { isIP } from 'node:net';

/** What a server shows to its clients. `cert` and `key` are PEM, and `cert` may be a chain. */
export interface Identity {
  cert: string;
  key: string;
  leaf: X509Certificate;
}

function readPem<T>(path: string, what: string, parse: (pem: string) => T): [string, T] {
  let pem: string;
  try {
    pem = readFileSync(path, 'utf8').replace(/^\uFEFF/, '');
  } catch (cause) {
    throw new Error(`cannot read ${path} (${(cause as NodeJS.ErrnoException).code})`, { cause });
  }
  try {
    return [pem, parse(pem)];
  } catch (cause) {
    throw new Error(`${path} holds no ${what}`, { cause });
  }
}

/** Throws, with the cause, if no client could accept these files. */
export function readIdentity(certPath: string, keyPath: string, now = Date.now()): Identity {
  const [cert, leaf] = readPem(certPath, 'PEM certificate', (pem) => new X509Certificate(pem));
  const [key, parsed] = readPem(keyPath, 'unencrypted PEM private key', createPrivateKey);
  if (!leaf.checkPrivateKey(parsed)) throw new Error(`${keyPath} is not the key of ${certPath}`);
  if (Date.parse(leaf.validTo) < now) throw new Error(`${certPath} expired on ${leaf.validTo}`);
  return { cert, key, leaf };
}

/** `host` is a name or an address, as in a URL. */
export function covers(certificate: X509Certificate, host: string): boolean {
  const bare = host.replace(/^\[(.*)\]$/, '$1');
  return (isIP(bare) ? certificate.checkIP(bare) : certificate.checkHost(bare)) !== undefined;
}
