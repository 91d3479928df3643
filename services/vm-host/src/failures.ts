import { statfs } from 'node:fs/promises';
import { BlockdError } from '@offshoot/block-client';
import { OffshootError } from '@offshoot/contracts';

const NEARLY_FULL_BYTES = 8 * 2 ** 20;

export const stopping = () => new OffshootError('unavailable', 'the node is stopping');
export const lapsed = () =>
  new OffshootError('unavailable', "the node's lease has lapsed, so it runs no guest for now");

/** A VMM ended under a snapshot that has run before, so another try may well work. */
export class VmmEnded extends Error {}

export const isBlockdAway = (error: unknown): error is BlockdError =>
  error instanceof BlockdError && error.code === 'unavailable';

/** Both our own errors and blockd's have this code. */
export const isDamage = (error: unknown) => (error as { code?: unknown }).code === 'corrupt';

/** Turns a failed step into an error that tells the caller what they can act on. */
export async function explain(step: string, cause: unknown, dir: string): Promise<OffshootError> {
  if (cause instanceof OffshootError) return cause;
  const { code } = cause as { code?: unknown };
  if (code === 'corrupt') {
    return new OffshootError('corrupt', `${step} failed: a layer is damaged`, { cause });
  }
  if (isBlockdAway(cause)) {
    return new OffshootError('unavailable', `${step} failed: ${cause.message}`, { cause });
  }
  // A VMM does not say why its write failed, so look at the disk as well.
  const { bavail, bsize } = await statfs(dir);
  if (code === 'no_space' || code === 'ENOSPC' || bavail * bsize < NEARLY_FULL_BYTES) {
    return new OffshootError('no_space', `${step} failed: the node's disk is full`, { cause });
  }
  if (cause instanceof VmmEnded) {
    const how = cause.message.replace(/;.*/s, '');
    return new OffshootError('unavailable', `${step} failed: ${how}`, { cause });
  }
  if (code === 'unresponsive') {
    return new OffshootError('unavailable', `${step} failed: the guest did not answer`, { cause });
  }
  return new OffshootError('internal', `${step} failed; the node's log has the cause`, { cause });
}

/** For `catch`: rejects with what `explain` makes of the failure. */
export const explaining =
  (step: string, dir: string) =>
  async (cause: unknown): Promise<never> => {
    throw await explain(step, cause, dir);
  };
