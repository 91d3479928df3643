// `npm run pack:sdk [-- DIR]`: makes the SDK an npm tarball, in dist/ or DIR, and prints its path.
import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join, relative, resolve } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { build } from 'esbuild';
import ts from 'typescript';

const DEPENDENCIES = ['nats', 'tar', 'zod'];
const root = checkoutRoot();
const entry = join(root, 'libs/sdk/src/index.ts');
const destination = resolve(process.env.INIT_CWD ?? '.', process.argv[2] ?? join(root, 'dist'));

/** Each library's declarations, with imports that resolve with no `paths` and under `nodenext`. */
function writeDeclarations(outDir: string): void {
  const base = ts.readConfigFile(join(root, 'tsconfig.base.json'), (path) => ts.sys.readFile(path));
  const { options } = ts.parseJsonConfigFileContent(base.config, ts.sys, root);
  const emitting = { noEmit: false, declaration: true, emitDeclarationOnly: true };
  const program = ts.createProgram([entry], {
    ...options,
    ...emitting,
    outDir,
    rootDir: join(root, 'libs'),
  });
  const { diagnostics } = program.emit(undefined, (path, text) => {
    const resolvable = text
      .replace(
        /(?<=(?:from |import\()['"])@offshoot\/([\w-]+)/g,
        (_, library: string) => `./${relative(dirname(path), join(outDir, library, 'src/index'))}`,
      )
      .replace(/(?<=(?:from |import\()['"])\.[^'"]*/g, '$&.js');
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, resolvable);
  });
  if (diagnostics.length > 0)
    throw new Error(ts.formatDiagnostics(diagnostics, ts.createCompilerHost(options)));
}

function manifest() {
  const own = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8')) as {
    version: string;
    engines: object;
    dependencies: Record<string, string>;
  };
  return {
    name: '@offshoot/sdk',
    version: own.version,
    description: 'The client of Offshoot, self-hosted microVM sandboxes for AI agents',
    type: 'module',
    engines: own.engines,
    exports: { types: './types/sdk/src/index.d.ts', default: './index.js' },
    dependencies: Object.fromEntries(DEPENDENCIES.map((name) => [name, own.dependencies[name]])),
  };
}

const staged = mkdtempSync(join(tmpdir(), 'offshoot-sdk-'));
try {
  await build({
    absWorkingDir: root,
    entryPoints: [entry],
    outdir: staged,
    ...{ bundle: true, splitting: true, external: DEPENDENCIES },
    ...{ platform: 'node', target: 'node20', format: 'esm' },
  });
  writeDeclarations(join(staged, 'types'));
  writeFileSync(join(staged, 'package.json'), `${JSON.stringify(manifest(), null, 2)}\n`);
  mkdirSync(destination, { recursive: true });
  const pack = ['pack', '--json', '--pack-destination', destination];
  const [{ filename }] = JSON.parse(
    execFileSync('npm', pack, { cwd: staged, encoding: 'utf8' }),
  ) as [{ filename: string }];
  console.log(join(destination, filename));
} finally {
  rmSync(staged, { recursive: true, force: true });
}
