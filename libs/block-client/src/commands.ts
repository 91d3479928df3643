import { execFile } from 'node:child_process';
import { resolve } from 'node:path';
import { BlockdError } from './errors';
import { parseReply, resultOf } from './protocol';
import type { FrontEnd, LayerInfo } from './types';

const COMMAND_TIMEOUT_MS = 3_600_000;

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

/** Writes a stack, lowest layer first, as a sparse plain file at `out`, which must not exist. */
export async function flattenLayers(binary: string, layers: string[], out: string): Promise<void> {
  await run(binary, ['flatten', resolve(out), ...layers.map((layer) => resolve(layer))]);
}
