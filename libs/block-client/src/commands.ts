import { execFile } from 'node:child_process';
import { resolve } from 'node:path';
import { BlockdError } from './errors';
import { parseReply, resultOf } from './protocol';
import type { FrontEnd, LayerInfo } from './types';

const COMMAND_TIMEOUT_MS = 3_600_000;

/** The block size at which to compress a disk's layers, and `compressLayer`'s default. */
export const DISK_BLOCK_BYTES = 32 * 1024;
/** The block size at which to compress memory, whose pages are read one here and one there. */
export const MEMORY_BLOCK_BYTES = 4 * 1024;

async function run<T>(binary: string, args: string[]): Promise<T> {
  const { cause, stdout } = await new Promise<{ cause: Error | null; stdout: string }>((done) => {
    execFile(binary, args, { timeout: COMMAND_TIMEOUT_MS }, (cause, stdout) =>
      done({ cause, stdout }),
    );
  });
  const reply = parseReply(stdout);
  if (reply) return resultOf<T>(reply);
  const why = cause?.message ?? `unexpected output: ${stdout}`;
  throw new BlockdError('unavailable', `blockd ${args[0]} did not run: ${why}`, { cause });
}

/** Tries each front end as the current user, and says why it can or cannot be used. */
export function probeFrontEnds(
  binary: string,
): Promise<Record<FrontEnd, { usable: boolean; reason: string }>> {
  return run(binary, ['probe']);
}

/** Turns a raw image into a sealed, synced layer at `out`, which must not exist. */
export function importLayer(
  binary: string,
  raw: string,
  out: string,
): Promise<LayerInfo & { virtualBytes: number }> {
  return run(binary, ['import', resolve(raw), resolve(out)]);
}

/**
 * Writes a plain sealed layer as an unsynced ZFile at `out`, which must not exist. Equal content
 * gives equal bytes. `blockBytes` is a power of two from 4 to 32 KiB; zstd is the default.
 */
export function compressLayer(
  binary: string,
  layer: string,
  out: string,
  options: { blockBytes?: number; algorithm?: 'zstd' | 'lz4' } = {},
): Promise<{ fileBytes: number }> {
  const { blockBytes = DISK_BLOCK_BYTES, algorithm = 'zstd' } = options;
  const flags = ['--block-bytes', String(blockBytes), '--algorithm', algorithm];
  return run(binary, ['compress', resolve(layer), resolve(out), ...flags]);
}

/**
 * Writes a stack, lowest layer first, as a sparse plain file at `out`, which must not exist. A
 * ZFile or a tar-wrapped layer needs no sidecar. A plain layer does, unless `foreign` is set.
 */
export async function flattenLayers(
  binary: string,
  layers: string[],
  out: string,
  { foreign = false }: { foreign?: boolean } = {},
): Promise<void> {
  const paths = [out, ...layers].map((path) => resolve(path));
  await run(binary, ['flatten', ...(foreign ? ['--foreign'] : []), ...paths]);
}

/** Kills the blockd or the warden that listens at `socket`, even one that is stopped or stuck. */
export async function evict(binary: string, socket: string): Promise<void> {
  await run(binary, ['evict', resolve(socket)]);
}

/**
 * Ends the VMMs, the blockd and the warden that a dead owner left in `runDir`, and removes their
 * jails, cgroups, mount and devices. It does no harm where nothing is left.
 */
export async function clearNode(binary: string, runDir: string): Promise<void> {
  await run(binary, ['clear', resolve(runDir)]);
}
