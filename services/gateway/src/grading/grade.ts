import {
  hasCode,
  ignoring,
  MAX_COLLECTED_BYTES,
  OffshootError,
  REWARD_VARIABLE,
  vmHostCalls,
  type Absence,
  type Grade,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { counter, inSpan } from '@offshoot/telemetry';
import type { Context } from '../dispatcher';
import { lostResult, withOutputCut } from '../exec-results';
import type { Kit } from '../kit';
import { Throwaway } from '../throwaway/throwaway';
import { runTool, toolOutput } from '../throwaway/tool';
import { placeHiddenFiles } from './hidden-files';
import { rewardOf } from './reward';

/** What a grade may take besides its verifier. */
const PREPARATION_MS = 600_000;
const MAX_STREAM_BYTES = 128 * 1024;

const grades = counter('offshoot.gateway.grades', 'Grades, by outcome');

type Request = ParsedRequestOf<'sandbox.grade'>;

const faulted = (cause: string): Grade => ({ ...lostResult(cause), reward: null, outputs: [] });

/** Makes `path` in a fresh sandbox what it is in the agent's copy, be that nothing. */
async function carryOver(copy: Throwaway, fresh: Throwaway, path: string): Promise<void> {
  const found = await copy
    .call('file.stat', { path, user: '0', follow: true })
    .catch(ignoring('not_found', 'invalid_request'));
  if (found?.type !== 'directory' && found?.type !== 'file') {
    return runTool(fresh, ['receive', path, '--kind', 'none']);
  }
  const kind = found.type === 'file' ? 'file' : 'folder';
  const packed = toolOutput(copy, ['pack', path, '--as', 'file']);
  await runTool(fresh, ['receive', path, '--kind', kind], packed);
}

/** Relative paths start from the folder of the verifier. */
async function collect(guest: Throwaway, { outputs = [], user, cwd }: Request) {
  const collected: Grade['outputs'] = [];
  let leftBytes = MAX_COLLECTED_BYTES;
  for (const path of outputs) {
    const whole = cwd === undefined || /^[/~]/.test(path) ? path : `${cwd}/${path}`;
    const file = await guest
      .call('file.read', { path: whole, user, maxBytes: Math.max(leftBytes, 1) })
      .catch(ignoring('not_found', 'invalid_request', 'permission_denied'));
    const bytes = Buffer.from(file?.data ?? '', 'base64').subarray(0, leftBytes);
    const sizeBytes = file?.sizeBytes ?? 0;
    leftBytes -= bytes.length;
    const data = file ? bytes.toString('base64') : null;
    collected.push({ path, data, sizeBytes, truncated: bytes.length < sizeBytes });
  }
  return collected;
}

/** `fill` runs before the hidden files are there. A retry goes on from where the first try got to. */
async function verify(
  kit: Kit,
  guest: Throwaway,
  request: Request,
  fill?: () => Promise<void>,
): Promise<Grade> {
  const { bus, router } = kit;
  const { argv, script, user, cwd, env, stdin, stdinEncoding, timeoutMs } = request;
  const of = { project: guest.sandbox.project, id: guest.id };
  const onNode = <T>(send: (nodeId: string) => Promise<T | Absence>) =>
    router.deliver(of.project, of.id, send);

  const bench = await onNode((node) => bus.call(vmHostCalls.beginGrade, { ...of, user }, node));
  if (!bench.sealed) {
    await inSpan('place files', async () => {
      await fill?.();
      await placeHiddenFiles(kit, guest, request, bench.owner);
      await onNode((node) => bus.call(vmHostCalls.sealGrade, of, node));
    });
  }
  const command = { argv, script, user, cwd, stdin, stdinEncoding, timeoutMs };
  const variables = { ...env, [REWARD_VARIABLE]: bench.rewardFile };
  const { commandId, ...ended } = await guest.call(
    'sandbox.exec',
    { ...command, env: variables },
    'verify',
  );
  if (ended.outcome === 'sandbox_lost') return faulted(ended.cause ?? 'it was lost');
  const { text } = await onNode((node) => bus.call(vmHostCalls.readReward, of, node));
  const reward = rewardOf(ended, text);
  return {
    ...withOutputCut(ended, MAX_STREAM_BYTES),
    reward,
    outputs: await collect(guest, request),
  };
}

/** A failure that is not the caller's is a result, so that no trainer takes it for a bad rollout. */
async function orFault(guests: Throwaway[], work: Promise<Grade>): Promise<Grade> {
  try {
    return await work;
  } catch (error) {
    if (hasCode(error, 'sandbox_lost', 'unavailable', 'corrupt', 'internal', 'no_space')) {
      return faulted(error.message);
    }
    if (!hasCode(error, 'not_found', 'wrong_state')) throw error;
    // Its timeout, a budget or an operator may have stopped it.
    const looks = await Promise.allSettled(guests.map((guest) => guest.call('sandbox.get', {})));
    const allRun = looks.every(
      (look) => look.status === 'fulfilled' && look.value.state === 'running',
    );
    if (allRun) throw error;
    return faulted(error.message);
  }
}

async function run(kit: Kit, request: Request, context: Context): Promise<Grade> {
  const { id, step, archive, paths, keepProcesses, queueMs } = request;
  if (archive) {
    const { missing } = await kit.act(context, 'archive', 'upload.missing', { digests: [archive] });
    if (missing.length > 0) {
      throw new OffshootError(
        'not_found',
        `archive: ${archive} has not been uploaded, or has expired`,
      );
    }
  }
  const terms = { queueMs, timeoutMs: request.timeoutMs + Math.ceil(PREPARATION_MS * kit.scale) };
  const stopProcesses = !keepProcesses;
  await using copy = await Throwaway.fork(kit, context, 'copy', {
    id,
    step,
    stopProcesses,
    ...terms,
  });
  if (!paths) return await orFault([copy], verify(kit, copy, request));

  const { vcpus, memoryMib, diskMib, labels, limits } = copy.sandbox;
  const like = request.template
    ? { template: request.template }
    : { template: copy.sandbox.template, vcpus, memoryMib, diskMib };
  await using fresh = await Throwaway.create(kit, context, 'fresh', {
    ...like,
    labels,
    limits,
    ...terms,
  });
  const fill = async () => {
    for (const path of paths) await carryOver(copy, fresh, path);
  };
  return await orFault([copy, fresh], verify(kit, fresh, request, fill));
}

export async function grade(kit: Kit, request: Request, context: Context): Promise<Grade> {
  const result = await run(kit, request, context).catch((error: unknown) => {
    if (hasCode(error, 'sandbox_lost', 'corrupt')) return faulted(error.message);
    throw error;
  });
  grades.add(1, { outcome: result.outcome });
  return result;
}
