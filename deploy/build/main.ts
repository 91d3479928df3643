// Bundles the CLI and each service into one file under dist/, so that each starts quickly.
import { mkdir, readdir, rename, writeFile } from 'node:fs/promises';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { build } from 'esbuild';

const root = checkoutRoot();
const services = await readdir(join(root, 'services'));
const programs = [
  { out: 'cli', in: 'libs/cli/src/main.ts' },
  // Apart from the CLI, whose every command would otherwise have to parse it.
  { out: 'mcp', in: 'libs/cli/src/mcp/main.ts' },
  ...services.map((name) => ({ out: name, in: `services/${name}/src/main.ts` })),
].filter((program) => existsSync(join(root, program.in)));

const { outputFiles } = await build({
  absWorkingDir: root,
  entryPoints: programs,
  outdir: 'dist',
  bundle: true,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  write: false,
  // The two are one API. Through the longer name, a bundle would use zod before it had run.
  alias: { 'zod/v4': 'zod' },
  // Bundled CommonJS packages still call require() for Node's own modules.
  banner: {
    js: "import { createRequire as makeRequire } from 'node:module'; const require = makeRequire(import.meta.url);",
  },
});

// A running stack may restart a service at any moment, so each file appears whole.
await mkdir(join(root, 'dist'), { recursive: true });
for (const { path, contents } of outputFiles) {
  await writeFile(`${path}.${process.pid}`, contents);
  await rename(`${path}.${process.pid}`, path);
}
