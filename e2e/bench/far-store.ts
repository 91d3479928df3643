import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { checkoutRoot } from '@offshoot/assets';
import { build } from 'esbuild';
import { LATENCY_MS, READ_LOG_VARIABLE } from './simulated-store';

const SIMULATED_STORE = fileURLToPath(new URL('simulated-store.ts', import.meta.url));
const STORE_USERS = ['image-cache', 'snapshot-store'];

/** Puts a stack's store behind the simulated link, and counts what crosses that. */
export class FarStore {
  private constructor(private readonly bundles: string) {}

  static async open(): Promise<FarStore> {
    // A service finds the checkout from where its bundle lies.
    const far = new FarStore(mkdtempSync(join(checkoutRoot(), 'dist/bench-')));
    try {
      await bundleWithSimulatedStore(far.bundles);
      return far;
    } catch (error) {
      far.close();
      throw error;
    }
  }

  /** The settings that make a stack use it. */
  get env(): Record<string, string> {
    const programs = STORE_USERS.map((name): [string, string] => [
      `OFFSHOOT_PROGRAM_${name.toUpperCase().replace('-', '_')}`,
      join(this.bundles, `${name}.js`),
    ]);
    return { ...Object.fromEntries(programs), [READ_LOG_VARIABLE]: this.log };
  }

  resetCounts(): void {
    writeFileSync(this.log, '');
  }

  sentBytes(): number {
    return this.logged('bytes').reduce((sum, size) => sum + size, 0);
  }

  /** `serial` is the longest chain in which each request began after the one before was answered. */
  requests(): { all: number; serial: number } {
    const answeredMs = this.logged('request').sort((a, b) => a - b);
    let [serial, lastMs] = [0, -Infinity];
    for (const ms of answeredMs) if (ms - LATENCY_MS >= lastMs) [serial, lastMs] = [serial + 1, ms];
    return { all: answeredMs.length, serial };
  }

  close(): void {
    rmSync(this.bundles, { recursive: true, force: true });
  }

  private logged(kind: 'bytes' | 'request'): number[] {
    const lines = readFileSync(this.log, 'utf8').split('\n');
    return lines.flatMap((line) =>
      line.startsWith(kind) ? [Number(line.slice(kind.length))] : [],
    );
  }

  private get log(): string {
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
