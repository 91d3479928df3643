import { spawn, type ChildProcessWithoutNullStreams } from 'node:child_process';
import { OffshootError } from '@offshoot/contracts';

/** Where a tool sees its scratch folder, which is also its working folder. */
const SCRATCH = '/scratch';
const MEMORY_BYTES = 2 * 1024 ** 3;
/** libext2fs reads bitmaps with a thread for each core, whose stacks count as memory. */
const STACK_BYTES = 1024 ** 2;
const CPU_SECONDS = 3600;
const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

/**
 * The tools' clock, which makes their output repeatable: 2020-01-01. It must be above any inode's
 * number, or e2fsck takes a time of deletion for a link in the list of orphans.
 */
const FIXED_TIME = 1_577_836_800;

const ENVIRONMENT = {
  PATH: SYSTEM_PATH,
  LC_ALL: 'C',
  MALLOC_ARENA_MAX: '1',
  E2FSPROGS_FAKE_TIME: `${FIXED_TIME}`,
};

/**
 * Starts a tool that sees the system's programs and `dir`, and nothing else: no network, no other
 * process and no capability. It dies with this process.
 */
export function spawnConfined(
  dir: string,
  argv: string[],
  env: Record<string, string>,
): ChildProcessWithoutNullStreams {
  const args = [
    ['--unshare-all', '--die-with-parent', '--cap-drop', 'ALL'],
    ['--ro-bind', '/usr', '/usr'],
    ...['/bin', '/sbin', '/lib', '/lib64'].map((path) => ['--ro-bind-try', path, path]),
    ['--bind', dir, SCRATCH, '--chdir', SCRATCH, '--remount-ro', '/'],
    ['prlimit', `--as=${MEMORY_BYTES}`, `--stack=${STACK_BYTES}`],
    [`--cpu=${CPU_SECONDS}`, '--core=0', '--'],
    argv,
  ].flat();
  // In its own session, so that it has no terminal, and `killConfined` reaches all of it.
  return spawn('bwrap', args, { env: { ...ENVIRONMENT, ...env }, detached: true });
}

/** Kills the whole group: bwrap's child would wait for ever if only bwrap died while starting. */
export function killConfined({ pid, exitCode, signalCode }: ChildProcessWithoutNullStreams): void {
  if (pid !== undefined && exitCode === null && signalCode === null) process.kill(-pid, 'SIGKILL');
}

/** Resolves once the tool and all its output are gone: with null for success, else with why not. */
export function ending(child: ChildProcessWithoutNullStreams): Promise<string | null> {
  return new Promise((resolve) => {
    child.on('error', (error) => resolve(`bwrap: ${error.message}`));
    child.on('close', (code, signal) =>
      resolve(code === 0 ? null : `ended with ${signal ?? code}`),
    );
  });
}

/** The error for what a tool said. */
export function toolFailure(tool: string, output: string): OffshootError {
  const cause = new Error(`${tool}: ${output.trim()}`);
  if (/^(bwrap|prlimit): /m.test(output)) {
    return new OffshootError(
      'unsupported',
      'converting an image needs e2fsprogs 1.47 or newer, prlimit and bubblewrap, which needs ' +
        `root or user namespaces: ${output.trim().split('\n')[0]}`,
      { cause },
    );
  }
  if (/No space left on device|Disk quota exceeded|short write/.test(output)) {
    return new OffshootError('no_space', "the image cache's disk is full", { cause });
  }
  return new OffshootError('internal', `${tool} failed; the service log has the cause`, { cause });
}
