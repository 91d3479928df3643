import {
  OffshootError,
  sandbox as sandboxSchema,
  snapshotSummary,
  type SnapshotManifest,
  type SnapshotSummary,
} from '@offshoot/contracts';
import { digestsOf, type StoredSnapshot } from './objects';
import { script, type RedisIndex } from './redis-index';
import { chargeOfSnapshot } from './storage';

/** A node that stays away for longer than this is no longer told what to drop. */
export const DROP_KEPT_MS = 30 * 24 * 3600_000;
const SANDBOXES_A_PAGE = 50;

/** `snapshot:ID` is a snapshot's entry, and `gone:ID` what is left of it after a discard. */
const ENTRIES = `
local function objectOf(id) return 'snapshots/' .. id .. '.json' end
local function drop(id, nodeId)
  call('ZADD', 'drops:' .. nodeId, now, id)
  call('ZADD', 'dropping', now, nodeId)
  call('PEXPIRE', 'gone:' .. id, ${DROP_KEPT_MS})
end
local function changed(sandboxId)
  local stored = call('EXISTS', 'steps:' .. sandboxId) == 1
  for _, id in ipairs(stored and {} or call('SMEMBERS', 'of:' .. sandboxId)) do
    stored = stored or call('SISMEMBER', 'stored', id) == 1
  end
  if stored then call('ZADD', 'stored-sandboxes', 0, sandboxId)
  else call('ZREM', 'stored-sandboxes', sandboxId) end
end
`;

/** Also for the scripts that delete a template. `marked` means that it has a deletion object. */
export const DISCARD = `${ENTRIES}
local function discard(id, marked)
  local nodeId, sandboxId, project, name, written =
    unpack(call('HMGET', 'snapshot:' .. id, 'nodeId', 'sandboxId', 'project', 'name', 'written'))
  if not nodeId then return false end
  call('DEL', 'snapshot:' .. id)
  call('SET', 'gone:' .. id, marked and 'marked' or '')
  call('SREM', 'stored', id)
  call('SREM', 'pending', id)
  forgetObject(objectOf(id))
  if name ~= '' and call('HGET', 'names:' .. project, name) == id then
    call('HDEL', 'names:' .. project, name)
    call('ZREM', 'order:' .. project, name)
  end
  if sandboxId ~= '' then
    call('SREM', 'of:' .. sandboxId, id)
    call('SREM', 'steps:' .. sandboxId, id)
    changed(sandboxId)
  end
  if written then call('ZADD', 'erasures', now, id) end
  drop(id, nodeId)
  return true
end
`;

/**
 * The steps are `commit`, `prepare` (its object is about to be written), `store` (it was), `old`
 * and `found` (an object of either format was in the bucket).
 */
const ENTER = script(`${ENTRIES}
local step, id, nodeId, sandboxId, project, name, summary, manifest, digests, sandbox, charge, isStep = unpack(ARGV)
local entry = 'snapshot:' .. id
if call('EXISTS', 'gone:' .. id) == 1 then
  if step ~= 'commit' and step ~= 'prepare' then call('ZADD', 'erasures', now, id) end
  drop(id, nodeId)
  return 'discarded'
end
if call('EXISTS', entry) == 0 then
  if step == 'prepare' or step == 'store' then return 'unknown' end
  if name ~= '' then
    if call('HSETNX', 'names:' .. project, name, id) == 1 then
      call('ZADD', 'order:' .. project, 0, name)
    elseif step == 'commit' then
      return 'taken'
    end
  end
  call('HSET', entry, 'nodeId', nodeId, 'sandboxId', sandboxId, 'project', project, 'name', name,
    'summary', summary, 'manifest', manifest)
  call('SADD', 'pending', id)
  setRoots(objectOf(id), digests)
  if sandboxId ~= '' then call('SADD', 'of:' .. sandboxId, id) end
end
if step ~= 'commit' then call('HSET', entry, 'written', 1) end
if step == 'prepare' then
  setRoots(objectOf(id), digests)
  return 'entered'
end
if step == 'store' or step == 'found' then
  call('HSET', entry, 'manifest', manifest, 'sandbox', sandbox)
  call('SREM', 'pending', id)
  call('SADD', 'stored', id)
  call('HDEL', 'unreadable', objectOf(id))
  setRoots(objectOf(id), digests)
  setCharge(objectOf(id), charge ~= '' and charge)
  if isStep ~= '' then call('SADD', 'steps:' .. sandboxId, id) end
  if sandboxId ~= '' then changed(sandboxId) end
end
if sandboxId ~= '' then call('ZADD', 'reviews', now, sandboxId) end
return 'entered'`);

const DISCARD_ALL = script(`${DISCARD}
for _, id in ipairs(ARGV) do discard(id, false) end`);

const DISCARD_FOUND = script(`${DISCARD}
local id, nodeId, mark = unpack(ARGV)
if discard(id, mark == 'marked') then return end
call('SET', 'gone:' .. id, mark)
call('ZADD', 'erasures', now, id)
drop(id, nodeId)`);

const STATE = script(`
local id = ARGV[1]
if call('SISMEMBER', 'stored', id) == 1 then return 'stored' end
if call('SISMEMBER', 'pending', id) == 1 then return 'pending' end
if call('EXISTS', 'gone:' .. id) == 1 then return 'discarded' end
return call('HEXISTS', 'unreadable', 'snapshots/' .. id .. '.json') == 1 and 'unreadable' or 'unknown'`);

const MISSING = script(`
local missing = {}
for _, id in ipairs(ARGV) do
  if call('EXISTS', 'snapshot:' .. id) + call('EXISTS', 'gone:' .. id) == 0 then
    table.insert(missing, id)
  end
end
return missing`);

const DURABILITY = script(`
local answers = {}
for at, id in ipairs(ARGV) do
  answers[at] = call('SISMEMBER', 'stored', id) == 1 and 'store' or call('SISMEMBER', 'pending', id) == 1 and 'node'
end
return answers`);

/** `of:ID` has all of a sandbox's snapshots, and `steps:ID` those that were stored as steps. */
const ROWS = `
local function rowsOf(sandboxId, except)
  local rows = {}
  for _, id in ipairs(call('SMEMBERS', 'of:' .. sandboxId)) do
    if not except[id] then
      local summary, sandbox = unpack(call('HMGET', 'snapshot:' .. id, 'summary', 'sandbox'))
      table.insert(rows, {summary, call('SISMEMBER', 'stored', id), sandbox or ''})
    end
  end
  return rows
end
`;
const OF_SANDBOX = script(`${ROWS}
local steps, isStep = call('SMEMBERS', 'steps:' .. ARGV[1]), {}
for _, id in ipairs(steps) do isStep[id] = true end
return {rowsOf(ARGV[1], isStep), steps}`);
const STORED_SANDBOXES = script(`${ROWS}
local page = {}
for _, id in ipairs(call('ZRANGEBYLEX', 'stored-sandboxes', ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
  table.insert(page, {id, rowsOf(id, {})})
end
return page`);

const ASK_REVIEW = script(`
if call('EXISTS', 'of:' .. ARGV[1]) == 1 then call('ZADD', 'reviews', now, ARGV[1]) end`);

export type Step = 'commit' | 'prepare' | 'store' | 'old' | 'found';
export type State = 'stored' | 'pending' | 'discarded' | 'unreadable' | 'unknown';
type Row = [summary: string, stored: number, sandbox: string];

export const taken = (name: string) =>
  new OffshootError('already_exists', `there is already a template "${name}"`);

/** The sandbox whose reviews decide how long a snapshot lives, if any does. */
export const reviewedAs = ({ origin }: SnapshotSummary): string | undefined =>
  origin.kind === 'pause' || origin.kind === 'checkpoint' ? origin.sandboxId : undefined;

const epochOf = ({ origin }: SnapshotSummary) => ('epoch' in origin ? origin.epoch : 0);

/** Oldest first. Epochs come first, since the clocks of two nodes may differ. */
const parseRows = (rows: Row[]) =>
  rows
    .map(([summary, stored, sandbox]) => ({
      manifest: snapshotSummary.parse(JSON.parse(summary)),
      stored: stored === 1,
      sandbox,
    }))
    .sort(
      ({ manifest: a }, { manifest: b }) =>
        epochOf(a) - epochOf(b) || Date.parse(a.createdAt) - Date.parse(b.createdAt),
    );

/** The index of snapshots, stored or not. Nothing here touches the object store. */
export class Catalogue {
  constructor(private readonly index: RedisIndex) {}

  /** Safe to repeat. A name goes to the first snapshot or image that asks for it. */
  async enter(
    step: Step,
    manifest: SnapshotManifest,
    { sandbox, step: ofHistory }: Partial<Omit<StoredSnapshot, 'snapshot'>> = {},
  ): Promise<'entered' | 'discarded' | 'unknown'> {
    const { id, nodeId, origin } = manifest;
    const { project = '', name = '' } = origin.kind === 'named' ? origin : {};
    const outcome = await this.index.run<'entered' | 'discarded' | 'unknown' | 'taken'>(
      ENTER,
      ...[step, id, nodeId, reviewedAs(manifest) ?? '', project, name],
      JSON.stringify(snapshotSummary.parse(manifest)),
      // Only a template is ever resolved from the index.
      name && JSON.stringify(manifest),
      digestsOf(manifest).join(' '),
      sandbox ? JSON.stringify(sandbox) : '',
      chargeOfSnapshot(manifest),
      ofHistory ? 'step' : '',
    );
    if (outcome === 'taken') throw taken(name);
    return outcome;
  }

  /** Safe to repeat. Names are free at once, and objects and nodes' copies go soon after. */
  async discard(ids: string[]): Promise<void> {
    if (ids.length > 0) await this.index.run(DISCARD_ALL, ...ids);
  }

  /** For a snapshot that the bucket says is discarded, whether or not it has an entry. */
  async discardFound(id: string, nodeId: string, { marked }: { marked: boolean }): Promise<void> {
    await this.index.run(DISCARD_FOUND, id, nodeId, marked ? 'marked' : '');
  }

  stateOf(id: string): Promise<State> {
    return this.index.run(STATE, id);
  }

  missing(ids: string[]): Promise<string[]> {
    return this.index.run(MISSING, ...ids);
  }

  durabilityOf(ids: string[]): Promise<('node' | 'store' | null)[]> {
    return this.index.run(DURABILITY, ...ids);
  }

  /** A sandbox's pauses and checkpoints, oldest first; but of its stored steps only the ids. */
  async ofSandbox(sandboxId: string) {
    const [rows, storedSteps] = await this.index.run<[Row[], string[]]>(OF_SANDBOX, sandboxId);
    const snapshots = parseRows(rows).map(({ manifest, stored }) => ({ manifest, stored }));
    return { snapshots, storedSteps };
  }

  async askReview(sandboxId: string): Promise<void> {
    await this.index.run(ASK_REVIEW, sandboxId);
  }

  async storedSandboxes({ after = '', only }: { after?: string; only?: string }) {
    const range = only === undefined ? [`(${after}`, '+'] : [`[${only}`, `[${only}`];
    const page = await this.index.run<[string, Row[]][]>(
      STORED_SANDBOXES,
      ...range,
      SANDBOXES_A_PAGE,
    );
    const sandboxes = page.flatMap(([, rows]) => {
      const stored = parseRows(rows).filter((row) => row.stored);
      const described = stored.findLast((row) => row.sandbox);
      if (!described) return [];
      const sandbox = sandboxSchema.parse(JSON.parse(described.sandbox));
      return { sandbox, manifest: (stored.at(-1) ?? described).manifest };
    });
    return { sandboxes, next: page.length < SANDBOXES_A_PAGE ? null : (page.at(-1)?.[0] ?? null) };
  }
}
