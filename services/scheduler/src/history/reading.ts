import { MAX_STEPS, type ParsedRequestOf, type ResultOf, type Step } from '@offshoot/contracts';
import type { Parts } from '../parts';
import type { SandboxRecord } from '../record';
import { described, publicStep, requireHistory, requireStep } from './states';

/** A page must fit one message, even where each of its characters is escaped once more. */
const MAX_PAGE_BYTES = 450 * 1024;
const BATCH = 50;

function allNumbers({ nextStep }: SandboxRecord): number[] {
  const first = Math.max(1, nextStep - MAX_STEPS);
  return [0, ...Array.from({ length: nextStep - first }, (_, n) => first + n)];
}

async function pageOf(parts: Parts, id: string, all: number[], after = '-1', limit = Infinity) {
  const numbers = all.filter((number) => number > parseInt(after));
  const steps: Step[] = [];
  let bytes = 0;
  for (let at = 0; at < numbers.length; at += BATCH) {
    const batch = await parts.steps.read(id, numbers.slice(at, at + BATCH));
    for (const step of await described(parts, id, batch)) {
      bytes += Buffer.byteLength(JSON.stringify(step));
      if (steps.length === limit || bytes > MAX_PAGE_BYTES) {
        return { steps, next: String(steps.at(-1)?.number) };
      }
      steps.push(step);
    }
  }
  return { steps, next: null };
}

export async function listSteps(
  parts: Parts,
  project: string,
  { id, limit, after }: ParsedRequestOf<'history.list'>,
): Promise<ResultOf<'history.list'>> {
  const record = await parts.records.get(project, id);
  requireHistory(record.sandbox);
  const page = await pageOf(parts, id, allNumbers(record), after, limit);
  return { ...page, head: record.sandbox.step };
}

export async function getStep(
  parts: Parts,
  project: string,
  { id, step: number }: ParsedRequestOf<'history.get'>,
): Promise<Step> {
  const step = await requireStep(parts, await parts.records.get(project, id), number);
  return (await described(parts, id, [step]))[0] ?? publicStep(step, null);
}

export async function exportSteps(
  parts: Parts,
  project: string,
  { id, step, allBranches, after }: ParsedRequestOf<'history.export'>,
): Promise<ResultOf<'history.export'>> {
  const record = await parts.records.get(project, id);
  requireHistory(record.sandbox);
  if (step !== undefined) await requireStep(parts, record, step);
  // The head may move between two pages, so the cursor names the tip as well.
  const [, tip = step ?? record.sandbox.step ?? 0] = after?.split(':').map(Number) ?? [];
  const numbers = allBranches ? allNumbers(record) : await parts.steps.lineTo(id, tip);
  const { steps, next } = await pageOf(parts, id, numbers, after);
  const text = steps.map((each) => `${JSON.stringify({ sandboxId: id, ...each })}\n`).join('');
  return { text, next: next && `${next}:${tip}` };
}
