import { sample, type Sample } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { keys } from './keys';
import { luaKey, type Scripts } from './scripts';

const SAMPLES_KEPT = 720;
const KEPT_MS = 24 * 3600_000;

/** A stored format: a sample is a JSON array of its version, 1, and then these. */
const FIELDS = [
  ...['at', 'intervalMs', 'cpuPercent', 'hostMemoryBytes', 'diskReadBytes', 'diskWrittenBytes'],
  ...[
    'networkReceivedBytes',
    'networkSentBytes',
    'memoryUsedBytes',
    'memoryCachedBytes',
    'diskUsedBytes',
  ],
] as (keyof Sample)[];

/** Only a deleted sandbox's record expires, and its samples have gone with it. */
const ADD = `
for _, row in ipairs(input.rows) do
  local key = ${luaKey(keys.samples, 'row[1]')}
  if redis.call('PTTL', ${luaKey(keys.sandbox, 'row[1]')}) == -1 and redis.call('LINDEX', key, -1) ~= row[2] then
    redis.call('RPUSH', key, row[2])
    redis.call('LTRIM', key, -${SAMPLES_KEPT}, -1)
    redis.call('PEXPIRE', key, ${KEPT_MS})
  end
end`;

/** Each sandbox's latest metrics, whichever nodes it has run on. */
export class Samples {
  constructor(private readonly scripts: Scripts) {}

  async add(taken: { sandboxId: string; sample: Sample }[]): Promise<void> {
    const rows = taken.map((of) => [
      of.sandboxId,
      JSON.stringify([1, ...FIELDS.map((field) => of.sample[field])]),
    ]);
    await this.scripts.run(ADD, { rows });
  }

  async of(sandboxId: string, from?: string): Promise<Sample[]> {
    const lines = await viaRedis(this.scripts.redis.lrange(keys.samples(sandboxId), 0, -1));
    return lines
      .map((line) => (JSON.parse(line) as unknown[]).slice(1))
      .map((values) =>
        sample.parse(Object.fromEntries(FIELDS.map((field, at) => [field, values[at]]))),
      )
      .filter(({ at }) => from === undefined || Date.parse(at) >= Date.parse(from));
  }
}
