import { rmSync } from 'node:fs';
import { join } from 'node:path';
import type { SharedBoot, VmmIdentity } from '@offshoot/contracts';
import { startStack, type Stack, type TraceCollector } from '@offshoot/testing';
import { FarStore } from '../far-store';
import { sharedBoots } from '../stored';
import type { DebianImage } from './debian-image';

export const TEMPLATE = 'debian';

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
    readonly far: FarStore,
  ) {}

  static async open(image: DebianImage, env: Record<string, string>): Promise<Site> {
    const far = await FarStore.open();
    try {
      return new Site(await startStack({ env }), image, env, far);
    } catch (error) {
      far.close();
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
    for (const [name, value] of Object.entries(this.far.env)) {
      stack.env[name] = store === 'simulated' ? value : undefined;
    }
    await stack.up((this.nodes = nodes));
    this.far.resetCounts();
  }

  async close(): Promise<void> {
    await this.stack.stop().finally(() => this.far.close());
  }
}
