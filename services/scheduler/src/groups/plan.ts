import { randomInt } from 'node:crypto';
import {
  MAX_SEED,
  randomId,
  snapshotStoreCalls,
  UNCONFINED,
  USUAL_INGRESS,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import { originOf } from '../births';
import { capture, makeTemplate } from '../captures';
import { amended } from '../confine';
import { historyOf } from '../history/first-step';
import { lineageAt } from '../history/states';
import type { Parts } from '../parts';
import type { Birth, SandboxRecord } from '../record';
import type { GroupRecord } from './groups';

export type Request = ParsedRequestOf<'group.create'>;

export interface Plan {
  /** With no deadline yet: that counts from when all its members run. */
  record: GroupRecord;
  birth: Omit<Birth, 'id' | 'group'>;
}

/** Saves the state of the sandbox `id` as a template, which outlasts that sandbox and its node. */
function captureParent(parts: Parts, request: Request, caller: Caller, id: string, name: string) {
  const { step, count } = request;
  const work = async (record: SandboxRecord): Promise<Sandbox> => {
    const { sandbox } = record;
    await parts.quotas.requireRoom(sandbox, caller.quota, count);
    if (step !== undefined) {
      const snapshots = await lineageAt(parts, record, step);
      record = { ...record, snapshots, sandbox: { ...sandbox, state: 'paused' } };
    }
    await makeTemplate(parts, record, { snapshotId: randomId(), name });
    return sandbox;
  };
  return step === undefined
    ? capture(parts, id, caller, work)
    : parts.settler.inTurn(caller.project, id, work);
}

/** Fixes the one state that all members start from. `template` is its name, or is to be. */
export async function planOf(
  parts: Parts,
  request: Request,
  caller: Caller,
  template: string,
): Promise<Plan> {
  const { project, operationId: id } = caller;
  const { count, replace, budgetUsd, diskMib, env = {}, secrets = [], volumes = [] } = request;
  const parent =
    request.from === undefined
      ? undefined
      : await captureParent(parts, request, caller, request.from, template);
  const source = await parts.bus.call(snapshotStoreCalls.resolve, { project, template, diskMib });
  if (volumes.length > 0) await parts.records.whole();
  const { sizes, needs, from } = await originOf(parts, source, request);
  const shared = {
    project,
    template: parent?.template ?? template,
    parentId: parent?.id ?? null,
    labels: request.labels ?? parent?.labels ?? {},
  };
  const birth: Plan['birth'] = {
    ...shared,
    ...sizes,
    volumes,
    parentStep: request.step ?? parent?.step ?? null,
    ...amended(parent ?? { ...UNCONFINED, secrets: [...new Set(secrets)] }, request),
    timeoutMs: null,
    onTimeout: 'pause',
    onLost: 'keep',
    checkpointEveryMs: null,
    autoResume: false,
    diskOnlyOnTimeout: false,
    ingress: { ...(parent?.ingress ?? USUAL_INGRESS), public: false },
    history: historyOf(request.history, parent?.history ?? null),
  };
  const group: GroupRecord['group'] = {
    ...shared,
    id,
    state: 'running',
    count,
    replace,
    budgetUsd,
    deadline: null,
    cause: null,
    seed: request.seed ?? randomInt(MAX_SEED + 1),
    createdAt: new Date().toISOString(),
  };
  const record: GroupRecord = {
    version: 1,
    group,
    from,
    env,
    seeded: request.seed !== undefined,
    // With no origin, so that members spread over the nodes.
    needs: {
      memoryMib: needs.memoryMib,
      warmKey: needs.warmKey,
      vmm: 'vmm' in needs ? needs.vmm : undefined,
    },
    ownTemplate: parent ? template : null,
    stoppedAtUsd: null,
    operationId: null,
  };
  return { record, birth };
}
