import { OffshootError, type ExecResult } from '@offshoot/contracts';

const DECIMAL = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i;
/** The guest gives only so much of the file, so one of this length may have been cut. */
const MAX_LENGTH = 1024;

/** `text` is what the verifier wrote to its reward file, if it made one. */
export function rewardOf(
  { outcome, exitCode }: Pick<ExecResult, 'outcome' | 'exitCode'>,
  text: string | null,
): number {
  if (outcome === 'timeout' || outcome === 'out_of_memory') return 0;
  if (text === null) return Number(exitCode === 0);
  const reward = Number(text);
  const isNumber = Buffer.byteLength(text) < MAX_LENGTH && DECIMAL.test(text.trim());
  if (isNumber && Number.isFinite(reward)) return reward;
  const shown = JSON.stringify(text.length > 60 ? `${text.slice(0, 60)}...` : text);
  const message = `the verifier wrote ${shown} to its reward file, which is not a finite number`;
  throw new OffshootError('invalid_reward', message);
}
