import type { Bus } from '@offshoot/bus';
import {
  gatewayCalls,
  hasGuest,
  isDomain,
  matchesHost,
  noSuch,
  OffshootError,
  schedulerCalls,
  SECRET_MARK,
  secretInfo,
  type HeaderRules,
} from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import type { OwnOperations } from '../dispatcher';
import { Authorities } from './authorities';
import { SealedRules } from './header-rules';
import { Vault } from './vault';

/** Keeps secrets, and hands them to the proxies of the nodes whose sandboxes may use them. */
export class Secrets {
  private readonly keyed:
    { vault: Vault; rules: SealedRules; authorities: Authorities } | undefined;

  constructor(
    private readonly bus: Pick<Bus, 'call' | 'serve'>,
    redis: Redis,
    secretsKey: string | undefined,
  ) {
    if (secretsKey) {
      const vault = new Vault(redis, secretsKey);
      this.keyed = {
        vault,
        rules: new SealedRules(vault, secretsKey),
        authorities: new Authorities(secretsKey),
      };
    }
    bus.serve(gatewayCalls.bindings, async ({ sandboxId }) => {
      const { project, secrets, sealed } = await this.ofSandbox(sandboxId);
      const ofRules = this.parts.rules.open(project, sealed).map(({ host }) => host);
      const hosts = [...new Set([...secrets.flatMap((secret) => secret.hosts), ...ofRules])];
      return { hosts, authority: await this.parts.authorities.pemOf(project) };
    });
    bus.serve(gatewayCalls.credentials, ({ sandboxId, host }) => this.credentials(sandboxId, host));
  }

  readonly operations = {
    'secret.set': async (
      { value, format, anyHost, hosts = [], labels = {}, ...request },
      { project, principal },
    ) => {
      const usual = `${/^authorization$/i.test(request.header) ? 'Bearer ' : ''}${SECRET_MARK}`;
      const [before] = await this.parts.vault.find(project, [request.name]);
      const updatedAt = new Date().toISOString();
      const info = {
        ...request,
        hosts,
        labels,
        format: format ?? usual,
        updatedAt,

        revision: (before?.revision ?? 0) + 1,
        createdAt: before ? before.createdAt : updatedAt,
      };
      await this.parts.vault.set(project, info, value, principal.keyId);
      return info;
    },
    'secret.list': async (_request, { project }) => {
      const secrets = (await this.parts.vault.find(project)).map((each) => secretInfo.parse(each));
      return { secrets: secrets.sort((a, b) => (a.name < b.name ? -1 : 1)) };
    },
    'secret.delete': async ({ name }, { project, principal }) => {
      const [found] = await this.parts.vault.find(project, [name]);
      if (!found) throw noSuch('secret', name);
      await this.parts.vault.delete(project, name, principal.keyId);
      return secretInfo.parse(found);
    },
  } satisfies Partial<OwnOperations>;

  /** For a sandbox that is about to be given them. */
  async require(project: string, names: string[]): Promise<void> {
    const found = await this.parts.vault.find(project, names);
    const missing = names.find((name) => !found.some((secret) => secret.name === name));
    if (missing !== undefined) throw noSuch('secret', missing);
    const unbound = found.find(({ hosts }) => hosts.length === 0);
    if (!unbound) return;
    const message = `secret ${unbound.name} is bound to no host: name it in "headers"`;
    throw new OffshootError('invalid_request', message);
  }

  seal(project: string, rules: HeaderRules | string): Promise<string> {
    return this.parts.rules.close(project, rules);
  }

  private get parts() {
    if (this.keyed) return this.keyed;
    throw new OffshootError('unsupported', 'secrets need OFFSHOOT_SECRETS_KEY on every gateway');
  }

  private async ofSandbox(id: string) {
    const sandbox = (await this.bus.call(schedulerCalls.peek, { id }))?.sandbox;
    if (!sandbox || !hasGuest(sandbox.state)) {
      throw new OffshootError('unavailable', `sandbox ${id} has no guest`);
    }
    const { project, headers: sealed } = sandbox;
    return { project, sealed, secrets: await this.parts.vault.find(project, sandbox.secrets) };
  }

  /** Of two values for one header, the first counts, and rules come before secrets. */
  private async credentials(sandboxId: string, host: string) {
    if (!isDomain(host)) return null;
    const { vault, rules, authorities } = this.parts;
    const { project, secrets, sealed } = await this.ofSandbox(sandboxId);
    const ofSecrets = secrets
      .filter(({ hosts }) => matchesHost(hosts, host))
      .map((each) => {
        const secret = vault.open(project, each);
        const value = each.format.replaceAll(SECRET_MARK, () => secret);
        return { name: each.header, value, secrets: [secret], httpsOnly: each.httpsOnly };
      });
    const all = [...(await rules.headersFor(project, sealed, host)), ...ofSecrets];
    const names = all.map(({ name }) => name.toLowerCase());
    const headers = all.filter(({ name }, at) => names.indexOf(name.toLowerCase()) === at);
    return headers.length === 0 ? null : { headers, ...(await authorities.leafFor(project, host)) };
  }
}
