import { execFile } from 'node:child_process';
import { generateKeyPairSync, randomBytes, X509Certificate } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { isIP } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { readIdentity } from '@offshoot/tls';

const CA_DAYS = 3650;
/** The most that Apple's systems accept from a private CA. */
const LEAF_DAYS = 825;
const RENEWAL_MS = 365 * 24 * 3600_000;
const OPENSSL_TIMEOUT_MS = 60_000;
const LOOPBACK = ['localhost', '127.0.0.1'];

export type Write = (path: string, content: string) => Promise<void>;

async function openssl(...args: string[]): Promise<string> {
  try {
    return (await promisify(execFile)('openssl', args, { timeout: OPENSSL_TIMEOUT_MS })).stdout;
  } catch (cause) {
    const { code, stderr } = cause as { code?: unknown; stderr?: string };
    const reason = code === 'ENOENT' ? 'is not installed' : `failed: ${stderr?.trim()}`;
    throw new Error(`openssl ${reason}`, { cause });
  }
}

async function certify(key: string, name: string, extensions: string[], signing: string[]) {
  const dir = await mkdtemp(join(tmpdir(), 'offshoot-ca-'));
  const [request, config] = [join(dir, 'request'), join(dir, 'config')];
  try {
    const subject = `/O=Offshoot/CN=${name.slice(0, 64)}`;
    const lines = ['[req]', 'distinguished_name=req', '[own]', 'subjectKeyIdentifier=hash'];
    await writeFile(config, `${[...lines, ...extensions].join('\n')}\n`);
    await openssl('req', '-new', '-config', config, '-key', key, '-subj', subject, '-out', request);
    return await openssl(
      ...['x509', '-req', '-in', request, '-sha256', '-extfile', config, '-extensions', 'own'],
      ...['-set_serial', `0x${randomBytes(16).toString('hex')}`, ...signing],
    );
  } finally {
    await rm(dir, { recursive: true, force: true });
  }
}

function newKey(): string {
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  return privateKey.export({ type: 'pkcs8', format: 'pem' }).toString();
}

/** An address has many spellings, so OpenSSL compares those. */
function namesExactly(leaf: X509Certificate, hosts: string[]): boolean {
  const named = leaf.subjectAltName?.split(', ') ?? [];
  const isNamed = (host: string) =>
    isIP(host) ? leaf.checkIP(host) !== undefined : named.includes(`DNS:${host}`);
  return named.length === hosts.length && hosts.every(isNamed);
}

/** A cluster's private certificate authority, in the files ca.crt and ca.key of its folder. */
export class Authority {
  private constructor(
    private readonly certPath: string,
    private readonly keyPath: string,
    readonly pem: string,
    private readonly write: Write,
  ) {}

  /** An authority that exists is never replaced. Its key is needed only to issue. */
  static async open(dir: string, write: Write): Promise<Authority> {
    const [cert, key] = [join(dir, 'ca.crt'), join(dir, 'ca.key')];
    if (!existsSync(cert)) {
      if (!existsSync(key)) await write(key, newKey());
      const extensions = [
        'basicConstraints=critical,CA:TRUE,pathlen:0',
        'keyUsage=critical,keyCertSign,cRLSign',
      ];
      const signing = ['-signkey', key, '-days', `${CA_DAYS}`];
      await write(cert, await certify(key, 'Offshoot cluster CA', extensions, signing));
    }
    return new Authority(cert, key, readFileSync(cert, 'utf8'), write);
  }

  /** Sees that `dir` has a certificate for these hosts and loopback, good for a year at least. */
  async provide(dir: string, name: string, wanted: string[]): Promise<void> {
    const [cert, key] = [join(dir, 'tls.crt'), join(dir, 'tls.key')];
    const hosts = [...new Set([...wanted, ...LOOPBACK])];
    if (this.isGood(cert, key, hosts)) return;
    readIdentity(this.certPath, this.keyPath);
    if (!existsSync(key)) await this.write(key, newKey());
    const extensions = [
      'basicConstraints=critical,CA:FALSE',
      'keyUsage=critical,digitalSignature',
      // NATS servers show their certificates to each other.
      `extendedKeyUsage=serverAuth${name === 'nats' ? ',clientAuth' : ''}`,
      'authorityKeyIdentifier=keyid',
      `subjectAltName=${hosts.map((host) => `${isIP(host) ? 'IP' : 'DNS'}:${host}`).join(',')}`,
    ];
    const signing = ['-CA', this.certPath, '-CAkey', this.keyPath, '-days', `${LEAF_DAYS}`];
    await this.write(cert, await certify(key, name, extensions, signing));
  }

  private isGood(cert: string, key: string, hosts: string[]): boolean {
    try {
      const { leaf } = readIdentity(cert, key, Date.now() + RENEWAL_MS);
      return leaf.verify(new X509Certificate(this.pem).publicKey) && namesExactly(leaf, hosts);
    } catch {
      // Missing, damaged or old: each is mended by a new certificate.
      return false;
    }
  }
}
