import { contentKey, ensureArtifact, run } from '@offshoot/assets';
import { testProgramDir, type Stack } from '@offshoot/testing';

const CLIENTS = [
  'e2b==2.68.0',
  'e2b-code-interpreter==2.11.15',
  'e2b-desktop==2.7.2',
  'nats-py==2.17.0',
];

/** A folder with these packages, as published. They are installed into the cache once. */
export async function pythonPackages(packages: string[]): Promise<string> {
  const python = await run('python3', ['--version']);
  const key = contentKey(python, ...packages);
  const install = ['-m', 'pip', 'install', '--quiet', '--no-compile', '--target'];
  return ensureArtifact({
    dir: testProgramDir(`python-${key}`),
    build: async (dir) => void (await run('python3', [...install, dir, ...packages])),
  });
}

export const pythonClients = () => pythonPackages(CLIENTS);

/**
 * Runs Python with E2B's SDKs and the NATS client, as after `eval "$(offshoot env)"`, and returns
 * its stdout. A failure throws.
 */
export async function runPython(stack: Stack, ...args: string[]): Promise<string> {
  const PYTHONPATH = await pythonClients();
  const env = { ...stack.variables, PYTHONPATH, NO_PROXY: '*', no_proxy: '*' };
  return (await run('python3', args, { env })).toString();
}
