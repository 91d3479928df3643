import { createHash } from 'node:crypto';
import { ensureArtifact, run } from '@offshoot/assets';
import { testProgramDir, type Stack } from '@offshoot/testing';

const SDKS = ['e2b==2.68.0', 'e2b-code-interpreter==2.11.15', 'e2b-desktop==2.7.2'];

/** E2B's Python SDKs, as published. They are installed into the cache once. */
async function installed(): Promise<string> {
  const python = await run('python3', ['--version']);
  const key = createHash('sha256').update(python).update(SDKS.join()).digest('hex').slice(0, 12);
  return ensureArtifact({
    dir: testProgramDir(`e2b-python-${key}`),
    async build(dir) {
      await run('python3', [
        '-m',
        'pip',
        'install',
        '--quiet',
        '--no-compile',
        '--target',
        dir,
        ...SDKS,
      ]);
    },
  });
}

/** Runs Python as after `eval "$(offshoot env)"`, and returns its stdout. A failure throws. */
export async function runPython(stack: Stack, ...args: string[]): Promise<string> {
  const env = { ...stack.variables, PYTHONPATH: await installed(), NO_PROXY: '*', no_proxy: '*' };
  return (await run('python3', args, { env })).toString();
}
