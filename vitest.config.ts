import { readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';

const here = (path: string) => fileURLToPath(new URL(path, import.meta.url));
const { compilerOptions } = JSON.parse(readFileSync(here('tsconfig.base.json'), 'utf8')) as {
  compilerOptions: { paths: Record<string, [string]> };
};
const alias = Object.fromEntries(
  Object.entries(compilerOptions.paths).map(([name, [path]]) => [name, here(path)]),
);

/**
 * For tests that start real processes. A file mostly waits for one guest, so a core each is enough.
 * Their limits only catch hangs.
 */
const maxWorkers = Math.min(availableParallelism(), 4);
const limitMs = 900_000 * Number(process.env.OFFSHOOT_TIMEOUT_SCALE ?? 1);
const patient = {
  maxWorkers,
  sequence: { groupOrder: 1 },
  testTimeout: limitMs,
  hookTimeout: limitMs,
};

const withStacks = { ...patient, globalSetup: 'e2e/boot-base.ts' };

/** Vitest takes a large file for a slow one. These are small, and would run alone at the end. */
const SLOW = /(ublk|agent|vmm-contract)\.system|(chaos|examples|grading|idle)\.e2e/;
class SlowFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    const rank = ({ moduleId }: TestSpecification) => Number(!SLOW.test(moduleId));
    return (await super.sort(files)).sort((a, b) => rank(a) - rank(b));
  }
}

export default defineConfig({
  resolve: { alias },
  test: {
    sequence: { sequencer: SlowFirst },
    projects: [
      {
        extends: true,
        test: {
          name: 'unit',
          include: ['{libs,services,deploy,e2e}/**/*.test.ts'],
          exclude: ['**/*.{system,e2e,faults,deploy,manual,package,templates}.test.ts'],
          maxWorkers,
          testTimeout: 60_000,
        },
      },
      {
        extends: true,
        test: {
          name: 'system',
          include: ['{libs,services,deploy,e2e}/**/*.system.test.ts'],
          ...patient,
          // Most of these only wait for a server.
          maxWorkers: maxWorkers + 1,
          sequence: { groupOrder: 2 },
        },
      },
      { extends: true, test: { name: 'e2e', include: ['e2e/**/*.e2e.test.ts'], ...withStacks } },
      {
        extends: true,
        test: { name: 'faults', include: ['e2e/**/*.faults.test.ts'], ...withStacks },
      },
      {
        extends: true,
        test: {
          name: 'manual',
          include: ['e2e/**/*.manual.test.ts'],
          maxConcurrency: maxWorkers,
          ...withStacks,
        },
      },
      {
        extends: true,
        test: { name: 'deploy', include: ['e2e/**/*.deploy.test.ts'], ...patient },
      },
      {
        extends: true,
        test: { name: 'package', include: ['e2e/**/*.package.test.ts'], ...patient },
      },
      {
        extends: true,
        test: { name: 'templates', include: ['e2e/**/*.templates.test.ts'], ...patient },
      },
    ],
  },
});
