import type { Bus } from '@offshoot/bus';
import {
  gatewayCalls,
  isDomain,
  matchesHost,
  OffshootError,
  schedulerCalls,
  SECRET_MARK,
  secretInfo,
} from '@offshoot/contracts';
import type { Redis } from '@offshoot/redis';
import type { OwnOperations } from '../dispatcher';
import { Authorities } from './authorities';
import { Vault, type StoredSecret } from './vault';

const noSuchSecret = (name: string) =>
  new OffshootError('not_found', `there is no secret ${JSON.stringify(name)}`);

/** Keeps secrets, and hands them to the proxies of the nodes whose sandboxes may use them. */
export class Secrets {
  private readonly keyed: { vault: Vault; authorities: Authorities } | undefined;

  constructor(
    private readonly bus: Pick<Bus, 'call' | 'serve'>,
    redis: Redis,
    secretsKey: string | undefined,
  ) {
    if (secretsKey) {
      this.keyed = {
        vault: new Vault(redis, secretsKey),
        authorities: new Authorities(secretsKey),
      };
    }
    bus.serve(gatewayCalls.bindings, async ({ sandboxId }) => {
      const { project, secrets } = await this.ofSandbox(sandboxId);
      const hosts = [...new Set(secrets.flatMap((secret) => secret.hosts))];
      return { hosts, authority: await this.parts.authorities.pemOf(project) };
    });
    bus.serve(gatewayCalls.credentials, ({ sandboxId, host }) => this.credentials(sandboxId, host));
  }

  readonly operations = {
    'secret.set': async ({ value, format, ...request }, { project, principal }) => {
      const usual = `${/^authorization$/i.test(request.header) ? 'Bearer ' : ''}${SECRET_MARK}`;
      const info = { ...request, format: format ?? usual, updatedAt: new Date().toISOString() };
      await this.parts.vault.set(project, info, value, principal.keyId);
      return info;
    },
    'secret.list': async (_request, { project }) => {
      const secrets = (await this.parts.vault.find(project)).map((each) => secretInfo.parse(each));
      return { secrets: secrets.sort((a, b) => (a.name < b.name ? -1 : 1)) };
    },
    'secret.delete': async ({ name }, { project, principal }) => {
      const [found] = await this.parts.vault.find(project, [name]);
      if (!found) throw noSuchSecret(name);
      await this.parts.vault.delete(project, name, principal.keyId);
      return secretInfo.parse(found);
    },
  } satisfies Partial<OwnOperations>;

  /** For a sandbox that is about to be given them. */
  async require(project: string, names: string[]): Promise<void> {
    const found = await this.parts.vault.find(project, names);
    const missing = names.find((name) => !found.some((secret) => secret.name === name));
    if (missing !== undefined) throw noSuchSecret(missing);
  }

  private get parts() {
    if (this.keyed) return this.keyed;
    throw new OffshootError('unsupported', 'secrets need OFFSHOOT_SECRETS_KEY on every gateway');
  }

  private async ofSandbox(id: string): Promise<{ project: string; secrets: StoredSecret[] }> {
    const sandbox = (await this.bus.call(schedulerCalls.peek, { id }))?.sandbox;
    if (!sandbox || ['paused', 'lost', 'deleted'].includes(sandbox.state)) {
      throw new OffshootError('unavailable', `sandbox ${id} has no guest`);
    }
    const { project } = sandbox;
    return { project, secrets: await this.parts.vault.find(project, sandbox.secrets) };
  }

  /** Of two secrets for one header, the sandbox's first counts. */
  private async credentials(sandboxId: string, host: string) {
    const { vault, authorities } = this.parts;
    const { project, secrets } = await this.ofSandbox(sandboxId);
    const bound = secrets.filter(({ hosts }) => isDomain(host) && matchesHost(hosts, host));
    const names = bound.map(({ header }) => header.toLowerCase());
    const headers = bound
      .filter(({ header }, at) => names.indexOf(header.toLowerCase()) === at)
      .map((each) => {
        const secret = vault.open(project, each);
        const value = each.format.replaceAll(SECRET_MARK, () => secret);
        return { name: each.header, value, secret, httpsOnly: each.httpsOnly };
      });
    return headers.length === 0 ? null : { headers, ...(await authorities.leafFor(project, host)) };
  }
}
