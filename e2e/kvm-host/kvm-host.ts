import { spawn, type ChildProcess } from 'node:child_process';
import { existsSync, realpathSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import type { Readable, Writable } from 'node:stream';
import { cacheDir, checkoutRoot, loadAssets, type Assets } from '@offshoot/assets';
import { makeBootFiles } from './boot-files';
import { FD, machineCommand } from './machine';

const DEFAULT_TIMEOUT_MS = 30 * 60_000;
const MEMORY_MIB = 6144;
const LOG_TAIL_CHARS = 8000;

export interface KvmHostOptions {
  /** Runs as root, in the checkout, with nothing on stdin. */
  argv: string[];
  /** The command sees these, and of this process's environment only what locates the assets. */
  env?: Record<string, string>;
  /** More files and folders to show, at the same paths. Writes to them stay in the host. */
  share?: string[];
  /** Counts from the start of the boot. */
  timeoutMs?: number;
  /** Not ended when the command ends. The default is this process's own. */
  stdout?: Writable;
  stderr?: Writable;
}

export class KvmHostTimeout extends Error {
  override name = 'KvmHostTimeout';
}

/**
 * Runs a command in an emulated machine that has a working /dev/kvm and ublk, and resolves with
 * its exit code. Rejects, with the tail of the console, if the machine fails or time runs out.
 */
export async function runInKvmHost(options: KvmHostOptions): Promise<number> {
  const assets = loadAssets({ ...process.env, ...options.env });
  const env = { ...assetEnvironment(assets), ...options.env };
  const shared = sharedPaths(assets, options.share ?? []);
  const [program = '', ...args] = machineCommand({
    kernelPath: assets.kernel.path,
    shared,
    memoryMib: MEMORY_MIB,
  });

  const job = { argv: options.argv, cwd: checkoutRoot(), env, shared };
  const { initramfs, scratchDisk } = await makeBootFiles(assets.kernel, job);
  try {
    const pipes = ['pipe', 'pipe', 'pipe', 'pipe', 'pipe'] as const;
    const machine = spawn(program, args, {
      stdio: ['ignore', 'ignore', ...pipes, initramfs.fd, scratchDisk.fd],
    });
    return await supervise(machine, options);
  } finally {
    await Promise.all([initramfs.close(), scratchDisk.close()]);
  }
}

function assetEnvironment({ firecracker }: Assets): Record<string, string> {
  return {
    PATH: `${dirname(process.execPath)}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin`,
    HOME: '/root',
    LANG: 'C.UTF-8',
    OFFSHOOT_CACHE: cacheDir(),
    ...(firecracker && { OFFSHOOT_FIRECRACKER: firecracker.binary }),
  };
}

function sharedPaths(assets: Assets, extra: string[]): string[] {
  const absent = extra.find((path) => !existsSync(path));
  if (absent) throw new Error(`cannot share ${absent}: it does not exist`);
  const paths = [
    ...['.', 'node_modules', 'target'].map((name) => join(checkoutRoot(), name)),
    process.execPath,
    cacheDir(),
    dirname(assets.kernel.path),
    assets.initramfs.path,
    assets.baseImage.dir,
    ...(assets.firecracker ? [assets.firecracker.binary, assets.firecracker.jailer] : []),
    ...extra.map((path) => resolve(path)),
  ].filter((path) => existsSync(path));
  return [...new Set(paths.flatMap((path) => [path, realpathSync(path)]))];
}

function supervise(machine: ChildProcess, options: KvmHostOptions): Promise<number> {
  const { stdout = process.stdout, stderr = process.stderr } = options;
  const { timeoutMs = DEFAULT_TIMEOUT_MS } = options;
  const stream = (fd: number) => machine.stdio.at(fd) as Readable;

  let log = '';
  for (const source of [stream(2), stream(FD.console)]) {
    source.setEncoding('utf8').on('data', (text: string) => {
      log = (log + text).slice(-LOG_TAIL_CHARS);
    });
  }

  // The status line gives the sizes of both outputs, whose ends may still be on their way.
  let status = '';
  let exitCode: number | undefined;
  const received = { stdout: 0, stderr: 0 };
  const stopIfComplete = () => {
    const [code, stdoutBytes, stderrBytes] = status.split(' ').map(Number);
    if (!status.endsWith('\n')) return;
    if (received.stdout !== stdoutBytes || received.stderr !== stderrBytes) return;
    exitCode = code;
    machine.kill('SIGKILL');
  };
  stream(FD.status).on('data', (chunk: Buffer) => {
    status = (status + chunk.toString()).slice(0, 100);
    stopIfComplete();
  });
  for (const [name, sink] of [['stdout', stdout] as const, ['stderr', stderr] as const]) {
    stream(FD[name]).pipe(sink, { end: false });
    stream(FD[name]).on('data', (chunk: Buffer) => {
      received[name] += chunk.length;
      stopIfComplete();
    });
  }

  let timedOut = false;
  const deadline = setTimeout(() => {
    timedOut = true;
    machine.kill('SIGKILL');
    // A sink that has stopped reading must not hold up the end.
    for (const fd of [FD.stdout, FD.stderr]) stream(fd).destroy();
  }, timeoutMs);

  return new Promise<number>((resolveExit, reject) => {
    machine.on('error', (cause) =>
      reject(new Error(`cannot start the KVM host: ${cause.message}`, { cause })),
    );
    // This comes once QEMU, the last holder of the pipes, is gone.
    machine.on('close', () => {
      if (exitCode !== undefined) return resolveExit(exitCode);
      const tail = log.replace(/^.*TCG doesn't support requested feature.*\n/gm, '').trimEnd();
      reject(
        timedOut
          ? new KvmHostTimeout(`the KVM host ran out of its ${timeoutMs / 1000} s\n${tail}`)
          : new Error(`the KVM host ended before its command did\n${tail}`),
      );
    });
  }).finally(() => clearTimeout(deadline));
}
