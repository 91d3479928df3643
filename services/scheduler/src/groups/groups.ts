import {
  groupSummary,
  noSuch,
  OffshootError,
  vmHostCalls,
  vmmIdentity,
  type GroupSummary,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import * as z from 'zod';
import { APPLY } from '../indexes';
import { keys } from '../keys';
import { TOMBSTONE_SECONDS } from '../records';
import type { Scripts } from '../scripts';

/** A stored format. Its members' ids follow from the group's. */
const groupRecord = z.object({
  version: z.literal(1),
  group: groupSummary,
  /** What each member starts from, and starts over from. */
  from: vmHostCalls.start.request.shape.from,
  needs: z.object({
    memoryMib: z.number(),
    warmKey: z.string().nullable(),
    vmm: vmmIdentity.optional(),
  }),
  env: z.record(z.string(), z.string()),
  /** Its creator chose the seed. */
  seeded: z.boolean(),
  /** The template that holds the state of the sandbox which it was made from. */
  ownTemplate: z.string().nullable(),
  /** Its cost when its members were last stopped for it. */
  stoppedAtUsd: z.string().nullable(),
  /** The operation that changed it last, which a retry of that recognises. */
  operationId: z.string().nullable(),
});
export type GroupRecord = z.infer<typeof groupRecord>;

const SWAP = `${APPLY}
if redis.call('GET', input.key) ~= ARGV[2] then return 0 end
apply(input.commands)
return 1`;

/** When upkeep must next look at it. From then on it does so each few seconds. */
function attentionMs({ state, budgetUsd, deadline }: GroupSummary): number {
  if (state === 'deleted') return Infinity;
  if (state === 'deleting' || budgetUsd !== null) return Date.now();
  return deadline === null ? Infinity : Date.parse(deadline);
}

/** Rollout groups in Redis. One is written only once all its members run. */
export class Groups {
  constructor(private readonly scripts: Scripts) {}

  async find(id: string): Promise<GroupRecord | null> {
    return (await this.read(id))?.record ?? null;
  }

  /** Another project's group looks just like one that does not exist. */
  async get(project: string, id: string): Promise<GroupRecord> {
    const record = await this.find(id);
    if (record?.group.project === project) return record;
    throw noSuch('group', id);
  }

  async requireBudget(id: string): Promise<void> {
    const { state, cause } = (await this.find(id))?.group ?? {};
    if (state === 'spent')
      throw new OffshootError('quota_exceeded', cause ?? 'its budget is spent');
  }

  /** The commands that write a record, with its indexes. */
  writing(record: GroupRecord): string[][] {
    const { id, project, state, createdAt } = record.group;
    const set = ['SET', keys.group(id), JSON.stringify(groupRecord.parse(record))];
    const [listed, job, dueMs] = [`${createdAt} ${id}`, `group ${id}`, attentionMs(record.group)];
    return [
      ...(state === 'deleted'
        ? [
            [...set, 'EX', `${TOMBSTONE_SECONDS}`],
            ['ZREM', keys.groupsOf(project), listed],
          ]
        : [set, ['ZADD', keys.groupsOf(project), '0', listed]]),
      dueMs === Infinity ? ['ZREM', keys.agenda, job] : ['ZADD', keys.agenda, `${dueMs}`, job],
    ];
  }

  /** `amend` runs again if another change gets ahead. It returns its argument to change nothing. */
  async change(id: string, amend: (record: GroupRecord) => GroupRecord): Promise<GroupRecord> {
    for (;;) {
      const found = await this.read(id);
      if (!found) throw noSuch('group', id);
      const next = amend(found.record);
      if (next === found.record) return next;
      const input = { key: keys.group(id), commands: this.writing(next) };
      if ((await this.scripts.run(SWAP, input, found.json)) === 1) return next;
    }
  }

  async list(
    project: string,
    { limit, after }: ParsedRequestOf<'group.list'>,
  ): Promise<ResultOf<'group.list'>> {
    const from = after === undefined ? '-' : `(${after}`;
    const page = await viaRedis(
      this.scripts.redis.zrangebylex(keys.groupsOf(project), from, '+', 'LIMIT', 0, limit + 1),
    );
    const shown = page.slice(0, limit);
    const records = await Promise.all(shown.map((entry) => this.find(entry.replace(/.* /, ''))));
    const groups = records.flatMap((record) => record?.group ?? []);
    return { groups, next: page.length > limit ? (shown.at(-1) ?? null) : null };
  }

  private async read(id: string) {
    const json = await viaRedis(this.scripts.redis.get(keys.group(id)));
    return json === null ? null : { json, record: groupRecord.parse(JSON.parse(json)) };
  }
}
