import { createECDH, generateKeyPairSync, hkdfSync, webcrypto } from 'node:crypto';
import * as x509 from '@peculiar/x509';
import { LRUCache } from 'lru-cache';

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const DAY_MS = 24 * 3600_000;
const LEAF_MS = 7 * DAY_MS;
const { subtle } = webcrypto;

x509.cryptoProvider.set(webcrypto);

/** The same for the same inputs, so every replica has it and nothing stores it. */
async function derivedKeys(secretsKey: string, project: string) {
  const d = Buffer.from(hkdfSync('sha256', secretsKey, project, 'offshoot authority 1', 32));
  // Below the curve's order, and not zero.
  d[0] = ((d[0] ?? 0) & 0x7f) | 1;
  const ecdh = createECDH('prime256v1');
  ecdh.setPrivateKey(d);
  const [x, y] = [1, 33].map((at) => ecdh.getPublicKey().toString('base64url', at, at + 32));
  const jwk = { kty: 'EC', crv: 'P-256', x, y };
  return {
    publicKey: await subtle.importKey('jwk', jwk, ALGORITHM, true, ['verify']),
    privateKey: await subtle.importKey(
      'jwk',
      { ...jwk, d: d.toString('base64url') },
      ALGORITHM,
      false,
      ['sign'],
    ),
  };
}

async function makeAuthority(secretsKey: string, project: string) {
  const keys = await derivedKeys(secretsKey, project);
  const cert = await x509.X509CertificateGenerator.createSelfSigned({
    serialNumber: '01',
    name: `O=Offshoot sandboxes, CN=${project}`,
    keys,
    // A snapshot keeps it for ever.
    notBefore: new Date('2020-01-01'),
    notAfter: new Date('2120-01-01'),
    signingAlgorithm: ALGORITHM,
    extensions: [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
      await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
    ],
  });
  return { keys, cert };
}

/** Each project's authority, which only its own sandboxes with secrets trust. */
export class Authorities {
  private readonly authorities = new LRUCache<string, Awaited<ReturnType<typeof makeAuthority>>>({
    max: 1000,
    ignoreFetchAbort: true,
    fetchMethod: (project) => makeAuthority(this.secretsKey, project),
  });
  private readonly leaves = new LRUCache<string, { cert: string; key: string }>({
    max: 10_000,
    ttl: DAY_MS,
  });

  constructor(private readonly secretsKey: string) {}

  async pemOf(project: string): Promise<string> {
    return (await this.authorities.forceFetch(project)).cert.toString('pem');
  }

  /** A certificate for the host, and its key, as PEM. */
  async leafFor(project: string, host: string): Promise<{ cert: string; key: string }> {
    const known = this.leaves.get(`${project} ${host}`);
    if (known) return known;
    const authority = await this.authorities.forceFetch(project);
    const { publicKey, privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
    const cert = await x509.X509CertificateGenerator.create({
      subject: 'O=Offshoot sandboxes',
      issuer: authority.cert.subjectName,
      notBefore: new Date(Date.now() - DAY_MS),
      notAfter: new Date(Date.now() + LEAF_MS),
      publicKey: publicKey.export({ type: 'spki', format: 'der' }),
      signingKey: authority.keys.privateKey,
      signingAlgorithm: ALGORITHM,
      extensions: [
        new x509.BasicConstraintsExtension(false, undefined, true),
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
        new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
        new x509.SubjectAlternativeNameExtension([{ type: 'dns', value: host }]),
        await x509.AuthorityKeyIdentifierExtension.create(authority.keys.publicKey),
      ],
    });
    const leaf = {
      cert: cert.toString('pem'),
      key: privateKey.export({ type: 'pkcs8', format: 'pem' }).toString(),
    };
    this.leaves.set(`${project} ${host}`, leaf);
    return leaf;
  }
}
