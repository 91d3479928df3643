// Bundles the CLI, each service and the console under dist/, so that each starts quickly.
import { mkdir, readdir, rename, rm, writeFile } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { build, type BuildOptions } from 'esbuild';
import { noticesOf } from './notices';

const root = checkoutRoot();
const services = await readdir(join(root, 'services'));
const programs = [
  // For an installed package, which has no source.
  { out: 'setup', in: 'deploy/setup/main.ts' },
  ...services.map((name) => ({ out: name, in: `services/${name}/src/main.ts` })),
];

const forNode = {
  absWorkingDir: root,
  outdir: 'dist',
  bundle: true,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  write: false,
  metafile: true,
  // The two are one API. Through the longer name, a bundle would use zod before it had run.
  alias: { 'zod/v4': 'zod' },
  // Bundled CommonJS packages still call require() for Node's own modules.
  banner: {
    js: "import { createRequire as makeRequire } from 'node:module'; const require = makeRequire(import.meta.url);",
  },
} satisfies BuildOptions;

const forServers = build({ ...forNode, entryPoints: programs });

// In parts, so that a command does not parse what only `doctor`, `mcp` or a build needs.
const forCli = build({
  ...forNode,
  entryPoints: { cli: 'libs/cli/src/main.ts' },
  splitting: true,
  chunkNames: 'cli-[hash]',
});

const forBrowsers = build({
  absWorkingDir: root,
  entryPoints: ['libs/console/src/main.tsx', 'libs/console/src/index.html'],
  outdir: 'dist/console',
  loader: { '.html': 'copy' },
  // The terminal and the desktop are loaded when they are opened.
  bundle: true,
  splitting: true,
  minify: true,
  format: 'esm',
  target: 'es2022',
  write: false,
  metafile: true,
});

const builds = await Promise.all([forServers, forCli, forBrowsers]);
// A running stack may restart a service at any moment, so each file appears whole.
for (const { path, contents } of builds.flatMap((it) => it.outputFiles)) {
  await mkdir(dirname(path), { recursive: true });
  await writeFile(`${path}.${process.pid}`, contents);
  await rename(`${path}.${process.pid}`, path);
}
const written = builds.flatMap((it) => it.outputFiles.map(({ path }) => basename(path)));
for (const name of await readdir(join(root, 'dist'))) {
  if (/^cli-\w+\.js$/.test(name) && !written.includes(name))
    await rm(join(root, 'dist', name), { force: true });
}
const inputs = builds.flatMap(({ metafile }) => Object.keys(metafile.inputs));
await writeFile(join(root, 'dist/NOTICES.txt'), noticesOf(root, inputs));
