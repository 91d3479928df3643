import { DEFAULT_PROJECT, type RegistryAuth } from '@offshoot/contracts';
import { digestOf, dockerAuth, registryName } from '@offshoot/oci';
import { InFlight } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import type { Fence } from '../../fence';
import { Login } from './login';
import { Registry } from './registry';
import { Repository } from './repository';
import { Transport, type TransportOptions } from './transport';

const STALL_MS = 30_000;
const RATE_WINDOW_MS = 120_000;
const FIRST_DELAY_MS = 250;
/** How long image-cache goes on with a password that has been removed from its config file. */
const REPOSITORY_TTL_MS = 30 * 60_000;

export interface RegistriesOptions extends Partial<TransportOptions> {
  /** Hosts that may speak plain HTTP, as loopback may. */
  insecureRegistries: string[];
  /** The wait before a first retry. Later ones double. */
  firstDelayMs?: number;
  /** How long a download may take over each MiB. */
  rateWindowMs?: number;
}

/** Hands out repositories, and keeps their connections and tokens between pulls. */
export class Registries {
  private readonly env: NodeJS.ProcessEnv;
  private readonly registries = new LRUCache<string, Registry>({ max: 1024 });
  private readonly repositories = new LRUCache<string, Repository>({
    max: 4096,
    ttl: REPOSITORY_TTL_MS,
  });
  private readonly lookups = new InFlight<RegistryAuth | undefined>();
  /** Made at first use, so that a bad proxy setting fails pulls and not the service. */
  private readonly transports = new Map<Fence | undefined, Transport>();

  constructor(private readonly options: RegistriesOptions) {
    this.env = options.env ?? process.env;
  }

  /**
   * With no `auth`, this service's own Docker config is used once the registry asks for a login.
   * Those logins are the operator's, and no other project gets them.
   */
  repository(
    name: { registry: string; repository: string },
    auth: RegistryAuth | undefined,
    project = DEFAULT_PROJECT,
  ): Repository {
    const fence = this.options.fence?.around(project);
    const borrows = !auth && project === DEFAULT_PROJECT;
    const key = digestOf(JSON.stringify([name.registry, name.repository, auth, borrows, !fence]));
    let repository = this.repositories.get(key);
    if (!repository) {
      const registry = this.registry(name.registry, fence);
      const credentials = () => (borrows ? this.ownAuth(name.registry) : Promise.resolve(auth));
      repository = new Repository(
        registry,
        name.repository,
        new Login(registry.transport, name, credentials),
      );
      this.repositories.set(key, repository);
    }
    return repository;
  }

  private registry(name: string, fence: Fence | undefined): Registry {
    const {
      insecureRegistries,
      firstDelayMs = FIRST_DELAY_MS,
      stallMs = STALL_MS,
      rateWindowMs = RATE_WINDOW_MS,
      ca,
    } = this.options;
    const isInsecure = insecureRegistries.some((each) => registryName(each) === name);
    const transport =
      this.transports.get(fence) ?? new Transport({ env: this.env, stallMs, ca, fence });
    this.transports.set(fence, transport);
    const key = `${name} ${!fence}`;
    const registry =
      this.registries.get(key) ??
      new Registry(name, transport, { isInsecure, firstDelayMs, rateWindowMs });
    this.registries.set(key, registry);
    return registry;
  }

  /** Never cached, so that a login counts at once; but pulls that ask together run one helper. */
  private ownAuth(registry: string): Promise<RegistryAuth | undefined> {
    return this.lookups.share(registry, () => dockerAuth(registry, this.env));
  }
}
