import { hasGuest } from '@offshoot/contracts';
import { keys } from './keys';
import { isStored } from './lineage';
import { isAtRest, lacksFirstStep, type SandboxRecord } from './record';

/** Most operations have ended by then, and so cost upkeep nothing. */
const FIRST_LOOK_MS = 1000;

/** A member of a set, or with a score, of a sorted set. */
type Entry = [key: string, member: string, score?: number];

/** Whether a lost sandbox is to come back by itself, and has anything to come back from. */
export function wantsRecovery({ sandbox, snapshots, loss, moving }: SandboxRecord): boolean {
  if (sandbox.state !== 'lost' || sandbox.onLost !== 'recover') return false;
  // Its pause was acknowledged, and may yet return with its node. Only its owner may give that up.
  if (loss === 'stranded' && !moving) return false;
  return snapshots.stored !== null || (snapshots.latest !== null && loss === 'ended');
}

/** Whether a group's lost member is to start over. */
export function wantsReplacement({ sandbox, member, loss, moving }: SandboxRecord): boolean {
  if (sandbox.state !== 'lost' || !member) return false;
  return !member.engaged || (member.replace && (loss !== 'stranded' || moving !== null));
}

/** When upkeep must next look at the sandbox. */
export function attentionMs(record: SandboxRecord): number {
  const { state, parked, updatedAt, deadline, checkpointEveryMs } = record.sandbox;
  const isUnready = record.confining || lacksFirstStep(record);
  const isUnfinished = state === 'paused' ? record.moving : state === 'running' && isUnready;
  if (!isAtRest(state) || isUnfinished) {
    return Date.parse(updatedAt) + FIRST_LOOK_MS;
  }
  const deadlineMs = deadline === null ? Infinity : Date.parse(deadline);
  if (parked) return deadlineMs;
  if (state === 'running') return Math.min(deadlineMs, checkpointEveryMs ? record.dueMs : Infinity);
  return wantsRecovery(record) || wantsReplacement(record) ? record.dueMs : Infinity;
}

function tiedTo({ sandbox: { state, nodeId }, snapshots, loss }: SandboxRecord) {
  if (state === 'lost' && loss === 'silence') return nodeId;
  const atRest = state === 'paused' || (state === 'lost' && loss === 'stranded');
  return atRest && !isStored(snapshots) ? snapshots.latest?.originId : undefined;
}

function entriesOf(record: SandboxRecord): Entry[] {
  const { id, state, project, nodeId, createdAt, volumes } = record.sandbox;
  if (state === 'deleted') return [];
  const entries: Entry[] = [[keys.project(project), `${createdAt} ${id}`, 0]];
  if (hasGuest(state)) entries.push([keys.guests(nodeId), id]);
  if (state === 'starting' || state === 'resuming') entries.push([keys.starting(nodeId), id]);
  for (const { name, mode } of volumes) {
    if (mode !== 'copy') entries.push([keys.mounts(project, name, mode), id]);
  }
  const tie = tiedTo(record);
  if (tie !== undefined) entries.push([keys.tied(tie), id]);
  const dueMs = attentionMs(record);
  if (dueMs !== Infinity) entries.push([keys.agenda, `sandbox ${id}`, dueMs]);
  return entries;
}

/** Runs what `reindex` returns. `CLAIM` and `FREE` keep a project's sums, and are safe to repeat. */
export const APPLY = `
local function apply(commands)
  for _, command in ipairs(commands) do
    local verb, key, id, vcpus, memoryMib = unpack(command)
    local function count(sign)
      redis.call('HINCRBY', key, '+vcpus', sign * vcpus)
      if redis.call('HINCRBY', key, '+memoryMib', sign * memoryMib) == 0 then redis.call('DEL', key) end
    end
    if verb == 'CLAIM' then
      if redis.call('HSETNX', key, id, 1) == 1 then count(1) end
    elseif verb == 'FREE' then
      if redis.call('HDEL', key, id) == 1 then count(-1) end
    else
      redis.call(unpack(command))
    end
  end
end`;

function claimOf({ sandbox: { id, state, project, vcpus, memoryMib } }: SandboxRecord): string[] {
  return [hasGuest(state) ? 'CLAIM' : 'FREE', keys.use(project), id, `${vcpus}`, `${memoryMib}`];
}

/** The commands that take the indexes from one version of a record to the next. */
export function reindex(before: SandboxRecord | null, after: SandboxRecord): string[][] {
  const { id, state } = after.sandbox;
  const entries = entriesOf(after);
  const stale = (before ? entriesOf(before) : []).filter(
    ([key, member]) => !entries.some((entry) => entry[0] === key && entry[1] === member),
  );
  return [
    ...stale.map(([key, member, score]) => [score === undefined ? 'SREM' : 'ZREM', key, member]),
    ...entries.map(([key, member, score]) =>
      score === undefined ? ['SADD', key, member] : ['ZADD', key, String(score), member],
    ),
    claimOf(after),
    ...(state === 'deleted'
      ? [['UNLINK', keys.samples(id), keys.steps(id), keys.keptSteps(id)]]
      : []),
  ];
}
