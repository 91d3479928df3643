import { spawn } from 'node:child_process';

const DEFAULT_TIMEOUT_MS = 60 * 60_000;
const STDOUT_LIMIT_BYTES = 256 * 1024 * 1024;
const STDERR_TAIL_CHARS = 6000;

export interface RunOptions {
  cwd?: string;
  /** Added to this process's environment. */
  env?: Record<string, string>;
  input?: Buffer;
  /** An open file that takes the output, which is then not returned. */
  stdoutFd?: number;
  /** An open file that the program gets as descriptor 3. */
  fd3?: number;
  timeoutMs?: number;
  /** Kills the program. */
  signal?: AbortSignal;
  /** What a failure's message calls the program. */
  name?: string;
  onStderr?: (text: string) => void;
}

/** Runs a program and returns its stdout. A failure's message ends with the tail of its stderr. */
export function run(program: string, args: string[], options: RunOptions = {}): Promise<Buffer> {
  const { cwd, env, input, stdoutFd, fd3, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  const { signal: cancel, name = program, onStderr } = options;
  return new Promise((resolve, reject) => {
    cancel?.throwIfAborted();
    const child = spawn(program, args, {
      cwd,
      env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin`, ...env },
      stdio: [input ? 'pipe' : 'ignore', stdoutFd ?? 'pipe', 'pipe', fd3 ?? 'ignore'],
    });
    let stoppedFor: string | undefined;
    const stop = (reason: string, signal?: NodeJS.Signals) => {
      stoppedFor ??= reason;
      child.kill(signal);
    };
    const deadline = setTimeout(() => stop(`took over ${timeoutMs / 1000} s`), timeoutMs);
    const onCancel = () => stop('was cancelled', 'SIGKILL');
    cancel?.addEventListener('abort', onCancel);
    const release = () => {
      clearTimeout(deadline);
      cancel?.removeEventListener('abort', onCancel);
    };

    const chunks: Buffer[] = [];
    let stdoutBytes = 0;
    let stderr = '';
    child.stdout?.on('data', (chunk: Buffer) => {
      stdoutBytes += chunk.length;
      if (stdoutBytes > STDOUT_LIMIT_BYTES) stop('printed too much');
      else chunks.push(chunk);
    });
    child.stderr?.setEncoding('utf8').on('data', (text: string) => {
      stderr = (stderr + text).slice(-STDERR_TAIL_CHARS);
      onStderr?.(text);
    });
    // A program that stops reading has failed, and its exit status says so.
    child.stdin?.on('error', () => undefined).end(input);

    child.on('error', (cause) => {
      release();
      reject(new Error(`cannot run ${program}: ${cause.message}`, { cause }));
    });
    child.on('close', (code, signal) => {
      release();
      if (code === 0 && !stoppedFor) return resolve(Buffer.concat(chunks));
      const ending = stoppedFor ?? (signal ? `was ended by ${signal}` : `exited with ${code}`);
      reject(new Error(`${name} ${ending}\n${stderr}`.trimEnd()));
    });
  });
}

/** Whether a program runs and exits with 0. */
export function succeeds(program: string, args: string[], options?: RunOptions): Promise<boolean> {
  return run(program, args, options).then(
    () => true,
    () => false,
  );
}
