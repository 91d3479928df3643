import {
  OffshootError,
  USUAL_HISTORY,
  type HistoryPolicy,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { deleteRecord } from '../deletion';
import type { Parts } from '../parts';
import { lacksFirstStep, type SandboxRecord } from '../record';
import { addStepTo } from './add-step';

/** What a request leaves out is `inherited`. */
export function historyOf(
  asked: ParsedRequestOf<'sandbox.create'>['history'],
  inherited: HistoryPolicy | null,
): HistoryPolicy | null {
  if (asked === undefined) return inherited;
  return asked === false ? null : { ...USUAL_HISTORY, ...inherited, ...(asked !== true && asked) };
}

/** Gives a new sandbox its step 0, in its turn. If that fails, so does its start. */
export async function withFirstStep(parts: Parts, given: SandboxRecord): Promise<SandboxRecord> {
  if (!lacksFirstStep(given) || given.sandbox.state !== 'running') return given;
  const first = { key: 'creation', command: null, refusal: null };
  const { record, step, failure } = await addStepTo(parts, given, first);
  if (step.durability) return record;
  const why = { cause: 'its first step failed', notes: { abandoned: true } };
  await deleteRecord(parts, record, why, true);
  throw failure ?? new OffshootError('unavailable', `${why.cause}: ${step.cause}`);
}
