import {
  headerRules,
  matchesHost,
  noSuch,
  OffshootError,
  SECRET_REFERENCE,
  type HeaderRules,
} from '@offshoot/contracts';
import { Sealing } from '@offshoot/service';
import type { StoredSecret, Vault } from './vault';

const VERSION = '1.';

const namesIn = (text: string) => [...text.matchAll(SECRET_REFERENCE)].map(([, name = '']) => name);

/** A pattern passes only if a wider one covers it. */
const mayGoTo = ({ hosts }: StoredSecret, host: string) =>
  hosts.length === 0 || matchesHost(hosts, host);

/** A sandbox's own headers for the egress proxy. Its record has them, encrypted. */
export class SealedRules {
  private readonly sealing: Sealing;

  constructor(
    private readonly vault: Vault,
    secretsKey: string,
  ) {
    this.sealing = new Sealing(secretsKey, 'offshoot header rules 1');
  }

  /** Checks the secrets that they name. Rules that are sealed already must be the project's own. */
  async close(project: string, given: HeaderRules | string): Promise<string> {
    const rules = typeof given === 'string' ? this.open(project, given, 'invalid_request') : given;
    const secrets = await this.secretsOf(project, rules);
    for (const { host, value } of rules) {
      for (const name of namesIn(value)) {
        const secret = secrets.get(name);
        if (!secret) throw noSuch('secret', name);
        if (mayGoTo(secret, host)) continue;
        throw new OffshootError('invalid_request', `secret ${name} is not bound to ${host}`);
      }
    }
    return VERSION + this.sealing.seal(JSON.stringify(rules), project);
  }

  open(project: string, sealed: string | null, code: 'corrupt' | 'invalid_request' = 'corrupt') {
    if (sealed === null) return [];
    const json = this.sealing.open(sealed.slice(VERSION.length), project);
    if (json !== undefined) return headerRules.parse(JSON.parse(json));
    const why = "they are damaged, or another project's, or OFFSHOOT_SECRETS_KEY has changed";
    throw new OffshootError(code, `the header rules cannot be read: ${why}`);
  }

  /** A rule whose secret is gone, or no longer goes to this host, adds nothing. */
  async headersFor(project: string, sealed: string | null, host: string) {
    const rules = this.open(project, sealed).filter((rule) => matchesHost([rule.host], host));
    const found = await this.secretsOf(project, rules);
    return rules.flatMap(({ name, value: text }) => {
      const used = namesIn(text).map((each) => found.get(each));
      const usable = used.filter((each): each is StoredSecret => !!each && mayGoTo(each, host));
      if (usable.length < used.length) return [];
      const values = new Map(usable.map((each) => [each.name, this.vault.open(project, each)]));
      const value = text.replace(SECRET_REFERENCE, (_, of: string) => values.get(of) ?? '');
      const httpsOnly = usable.some((each) => each.httpsOnly);
      return { name, value, secrets: [...values.values()], httpsOnly };
    });
  }

  private async secretsOf(project: string, rules: HeaderRules) {
    const found = await this.vault.find(
      project,
      rules.flatMap(({ value }) => namesIn(value)),
    );
    return new Map(found.map((secret) => [secret.name, secret]));
  }
}
