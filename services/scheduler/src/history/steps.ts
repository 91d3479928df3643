import { MAX_STEPS, storedStep, type StoredStep } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { APPLY } from '../indexes';
import { keys } from '../keys';
import type { Scripts } from '../scripts';

const LINE = `
local line, at = {}, input.tip
while at and at ~= '' do
  local parent = redis.call('HGET', input.key, 'parent ' .. at)
  if parent then table.insert(line, tonumber(at)) end
  at = parent
end
return line`;

/** Sandboxes' steps in Redis. They change only along with their sandbox's record. */
export class Steps {
  constructor(private readonly scripts: Scripts) {}

  /** Those of them that exist. */
  async read(id: string, numbers: number[]): Promise<StoredStep[]> {
    if (numbers.length === 0) return [];
    const found = await viaRedis(this.scripts.redis.hmget(keys.steps(id), ...numbers.map(String)));
    return found.flatMap((json) => (json === null ? [] : storedStep.parse(JSON.parse(json))));
  }

  /** The step that was added under this key. */
  async find(id: string, key: string): Promise<StoredStep | undefined> {
    const number = await viaRedis(this.scripts.redis.hget(keys.steps(id), `key ${key}`));
    return number === null ? undefined : (await this.read(id, [Number(number)]))[0];
  }

  /** The numbers of a step's ancestors, oldest first, and its own. It ends at a forgotten one. */
  async lineTo(id: string, tip: number): Promise<number[]> {
    const input = { key: keys.steps(id), tip: String(tip) };
    return (await this.scripts.run<number[]>(LINE, input)).reverse();
  }

  /** The snapshots that retention keeps, oldest first, each with the number of its latest step. */
  async kept(id: string): Promise<Map<string, number>> {
    const flat = await viaRedis(
      this.scripts.redis.zrange(keys.keptSteps(id), 0, '-1', 'WITHSCORES'),
    );
    return new Map(flat.flatMap((each, at) => (at % 2 ? [] : [[each, Number(flat[at + 1])]])));
  }

  async keeps(id: string, snapshotIds: string[]): Promise<boolean[]> {
    if (snapshotIds.length === 0) return [];
    const scores = await viaRedis(this.scripts.redis.zmscore(keys.keptSteps(id), snapshotIds));
    return scores.map((score) => score !== null);
  }

  /** The commands that write a step, or write it anew. */
  writing(id: string, step: StoredStep): string[][] {
    const { number, parent, snapshot } = step;
    const fields = [`${number}`, JSON.stringify(step), `parent ${number}`, `${parent ?? ''}`];
    return [
      ['HSET', keys.steps(id), ...fields],
      ...(snapshot ? [['ZADD', keys.keptSteps(id), `${number}`, snapshot.id]] : []),
    ];
  }

  /** The commands that add the next step, and forget the oldest if there are too many. */
  async adding(id: string, step: StoredStep, key: string): Promise<string[][]> {
    const [hash, oldest] = [keys.steps(id), step.number - MAX_STEPS];
    const named = ['HSET', hash, `key ${key}`, `${step.number}`, `key of ${step.number}`, key];
    if (oldest <= 0) return [...this.writing(id, step), named];
    const itsKey = await viaRedis(this.scripts.redis.hget(hash, `key of ${oldest}`));
    return [
      ...[...this.writing(id, step), named],
      ['HDEL', hash, `${oldest}`, `parent ${oldest}`, `key of ${oldest}`, `key ${itsKey}`],
      ['ZREMRANGEBYSCORE', keys.keptSteps(id), `${oldest}`, `${oldest}`],
    ];
  }

  /** The command that lets go of all states but the first and the latest `keepSteps`. */
  retaining(id: string, keepSteps: number): string[] {
    return ['ZREMRANGEBYRANK', keys.keptSteps(id), '1', `${-keepSteps - 1}`];
  }

  abandoning(id: string, snapshotId: string): string[] {
    return ['ZREM', keys.keptSteps(id), snapshotId];
  }

  /** For a sandbox that has no record yet. */
  async restore(id: string, steps: StoredStep[]): Promise<void> {
    const commands = steps.flatMap((step) => this.writing(id, step));
    await this.scripts.run(`${APPLY} apply(input.commands)`, { commands });
  }
}
