import { join } from 'node:path';
import { ensureArtifact, findProgram, run, testProgramDir } from '@offshoot/assets';
import { withProgress } from './progress';

const PROGRAM = 'github.com/jaegertracing/jaeger/cmd/jaeger';
/** The module's name for Jaeger 2.12.0, which compose.yaml runs. */
const VERSION = 'v1.75.0';

/**
 * Finds Jaeger 2, or compiles it. Debian has none, and conda-forge's is too old for OTLP. Its Go
 * module lacks the web pages, so this build has only the API that they call.
 */
export async function ensureJaeger(): Promise<string> {
  const found = findProgram('jaeger');
  if (found) return found;
  const go = findProgram('go');
  if (!go) throw new Error("a local trace viewer needs Jaeger 2's `jaeger` on PATH, or Go");
  const dir = await ensureArtifact({
    dir: testProgramDir('jaeger'),
    build: (cwd) =>
      withProgress('compiling Jaeger', async () => {
        const options = { cwd, env: { CGO_ENABLED: '0' } };
        await run(go, ['mod', 'init', 'viewer'], options);
        await run(go, ['get', '-tool', `${PROGRAM}@${VERSION}`], options);
        // Unoptimised, it compiles sooner.
        const flags = ['-gcflags=all=-N -l', '-ldflags=-s -w'];
        await run(go, ['build', ...flags, '-o', 'jaeger', PROGRAM], options);
      }),
  });
  return join(dir, 'jaeger');
}
