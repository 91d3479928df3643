import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { checkoutRoot } from '@offshoot/assets';
import type { SharedBoot, VmmIdentity } from '@offshoot/contracts';
import { startStack, type Stack, type TraceCollector } from '@offshoot/testing';
import { build } from 'esbuild';
import { sharedBoots } from '../stored';
import type { DebianImage } from './debian-image';
import { READ_LOG_VARIABLE } from './simulated-store';

export const TEMPLATE = 'debian';
const SIMULATED_STORE = fileURLToPath(new URL('simulated-store.ts', import.meta.url));
const STORE_USERS = ['image-cache', 'snapshot-store'];

export interface ImageBench {
  site: Site;
  vmm: VmmIdentity;
  traces: TraceCollector;
  rounds: number;
}

export interface Restart {
  store: 'local' | 'simulated';
  nodes?: number;
  /** Runs while the stack is down, once its caches are gone. */
  meanwhile?: () => Promise<void> | void;
}

/** A real stack for the rows of images, which can be made to forget all but its store. */
export class Site {
  private nodes = 1;

  private constructor(
    public stack: Stack,
    readonly image: DebianImage,
    private readonly env: Record<string, string>,
    private readonly bundles: string,
  ) {}

  static async open(image: DebianImage, env: Record<string, string>): Promise<Site> {
    // A service finds the checkout from where its bundle lies.
    const bundles = mkdtempSync(join(checkoutRoot(), 'dist/bench-'));
    try {
      await bundleWithSimulatedStore(bundles);
      return new Site(await startStack({ env }), image, env, bundles);
    } catch (error) {
      rmSync(bundles, { recursive: true });
      throw error;
    }
  }

  get nodeDir(): string {
    return join(this.stack.home, 'nodes/node-1');
  }

  /** Replaces the stack with one that has never seen the image. */
  async renew(): Promise<void> {
    await this.stack.stop();
    this.stack = await startStack({ env: this.env });
    this.nodes = 1;
  }

  async hasTemplate(): Promise<boolean> {
    const { templates } = await this.stack.client.call('template.list', {});
    return templates.some(({ name }) => name === TEMPLATE);
  }

  /** Imports the image as a user would, unless that has been done. */
  async pull(): Promise<void> {
    if (await this.hasTemplate()) return;
    await this.stack.cli('template', 'pull', `oci:${this.image.dir}`, '--name', TEMPLATE);
  }

  /** The template's boot snapshot, which is made if need be. */
  async prepared(): Promise<SharedBoot> {
    await this.pull();
    const request = { images: [TEMPLATE], waitMs: 3600_000 };
    const job = await this.stack.client.call('template.prepare', request);
    const [boot] = sharedBoots(this.stack.home);
    if (!boot?.startup) throw new Error(`the template was not prepared: ${JSON.stringify(job)}`);
    return boot;
  }

  /** Starts every process anew, with the caches of the nodes and of image-cache empty. */
  async restartCold({ store, nodes = 1, meanwhile }: Restart): Promise<void> {
    const { stack } = this;
    await stack.deleteAll();
    await stack.down();
    const caches = Array.from({ length: this.nodes }, (_, n) => `nodes/node-${n + 1}/cache`);
    for (const cache of [...caches, 'image-cache']) {
      rmSync(join(stack.home, cache), { recursive: true });
    }
    await meanwhile?.();
    stack.env[READ_LOG_VARIABLE] = this.readLog;
    for (const name of STORE_USERS) {
      const variable = `OFFSHOOT_PROGRAM_${name.toUpperCase().replace('-', '_')}`;
      stack.env[variable] = store === 'simulated' ? join(this.bundles, `${name}.js`) : undefined;
    }
    await stack.up((this.nodes = nodes));
    writeFileSync(this.readLog, '');
  }

  /** What the simulated store has sent since the stack came up. */
  originBytes(): number {
    const sizes = readFileSync(this.readLog, 'utf8').split('\n');
    return sizes.reduce((sum, size) => sum + Number(size), 0);
  }

  async close(): Promise<void> {
    await this.stack.stop().finally(() => rmSync(this.bundles, { recursive: true, force: true }));
  }

  private get readLog(): string {
    return join(this.bundles, 'reads.log');
  }
}

/** The services' own programs, as the build makes them, but for what opens their store. */
async function bundleWithSimulatedStore(outdir: string): Promise<void> {
  await build({
    absWorkingDir: checkoutRoot(),
    entryPoints: STORE_USERS.map((name) => ({ out: name, in: `services/${name}/src/main.ts` })),
    outdir,
    bundle: true,
    platform: 'node',
    target: 'node20',
    format: 'esm',
    banner: {
      js: "import { createRequire as makeRequire } from 'node:module'; const require = makeRequire(import.meta.url);",
    },
    plugins: [
      {
        name: 'simulated-store',
        setup: (bundler) =>
          bundler.onResolve({ filter: /^@offshoot\/object-store$/ }, ({ importer }) =>
            importer === SIMULATED_STORE ? undefined : { path: SIMULATED_STORE },
          ),
      },
    ],
  });
}
