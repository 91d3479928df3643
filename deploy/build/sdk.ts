import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join, relative } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { build } from 'esbuild';
import ts from 'typescript';

const root = checkoutRoot();
const entry = join(root, 'libs/sdk/src/index.ts');

export const ownManifest = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8')) as {
  version: string;
  license: string;
  engines: object;
  dependencies: Record<string, string>;
};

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

/** The SDK and its types. It imports the package's dependencies, where the programs bundle theirs. */
export async function buildSdk(outdir: string): Promise<void> {
  await build({
    absWorkingDir: root,
    entryPoints: [entry],
    outdir,
    bundle: true,
    splitting: true,
    external: Object.keys(ownManifest.dependencies),
    platform: 'node',
    target: 'node20',
    format: 'esm',
  });
  writeDeclarations(join(outdir, 'types'));
}
