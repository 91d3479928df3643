import type { GuestClient } from '@offshoot/guest-client';
import { entryAt } from '../guest/entry-at';

/** `update-ca-certificates` keeps what is here. */
const OWN_FILE = '/usr/local/share/ca-certificates/offshoot.crt';
/** Debian's and Alpine's. It is made if the image has none. */
const BUNDLE = '/etc/ssl/certs/ca-certificates.crt';
const OTHER_BUNDLES = ['/etc/pki/tls/certs/ca-bundle.crt', '/etc/ssl/ca-bundle.pem'];

/** For the runtimes that bring their own list of authorities. */
export const TRUST_VARIABLES = {
  NODE_EXTRA_CA_CERTS: OWN_FILE,
  SSL_CERT_FILE: BUNDLE,
  REQUESTS_CA_BUNDLE: BUNDLE,
};

/** Makes a new guest trust the authority under which the proxy answers for its secrets' hosts. */
export async function trust(guest: GuestClient, authority: string): Promise<void> {
  const payload = Buffer.from(`\n${authority}\n`);
  const exists = (path: string) => entryAt(guest, { path, follow: true });
  const append = (path: string) => guest.call('file.write', { path, append: true }, { payload });
  await guest.call('file.write', { path: OWN_FILE, truncate: true, mode: 0o644 }, { payload });
  for (const target of (await exists(BUNDLE)) ? [] : OTHER_BUNDLES) {
    if (!(await exists(target))) continue;
    await guest.call('file.symlink', { path: BUNDLE, target });
    break;
  }
  await append(BUNDLE);
}
