import { execFile } from 'node:child_process';

const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const TIMEOUT_MS = 300_000;

/** Runs a system program. A failure has the first line of what it said. */
export function run([program = '', ...words]: string[], input = ''): Promise<string> {
  const options = { env: { PATH: SYSTEM_PATH }, timeout: TIMEOUT_MS };
  return new Promise((resolve, reject) => {
    const child = execFile(program, words, options, (cause, stdout, stderr) => {
      if (!cause) return resolve(stdout);
      const said = stderr.trim().split('\n').slice(0, 2).join(': ');
      const why = cause.code === 'ENOENT' ? 'is not installed' : `failed: ${said}`;
      reject(new Error(`${program} ${why}`, { cause }));
    });
    // One that ends early reports that by its exit.
    child.stdin?.on('error', () => undefined).end(input);
  });
}
