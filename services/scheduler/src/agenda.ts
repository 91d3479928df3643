import { keys } from './keys';
import type { Scripts } from './scripts';

/** A job that has not been crossed off or put off by then is given out again. */
export const CLAIM_MS = 2000;

const CLAIM = `
local due = redis.call('ZRANGEBYSCORE', '${keys.agenda}', '-inf', now, 'LIMIT', 0, input.most)
for _, job in ipairs(due) do redis.call('ZADD', '${keys.agenda}', now + ${CLAIM_MS}, job) end
return due`;

const PUT_OFF = `
if (redis.call('HGET', input.key, 'sequence') or '0') ~= input.sequence then return end
if input.forMs then redis.call('ZADD', '${keys.agenda}', 'XX', now + input.forMs, input.job)
else redis.call('ZREM', '${keys.agenda}', input.job) end`;

export interface Job {
  kind: 'sandbox' | 'fork' | 'group' | 'node';
  id: string;
}

/** What needs attention, and when. Each job that falls due goes to one replica. */
export class Agenda {
  constructor(private readonly scripts: Scripts) {}

  async claim(most: number): Promise<Job[]> {
    const due = await this.scripts.run<string[]>(CLAIM, { most });
    return due.map((job) => {
      const [kind, id] = job.split(' ') as [Job['kind'], string];
      return { kind, id };
    });
  }

  /** Puts off a sandbox's job, perhaps for ever, unless a later change has entered it anew. */
  async putOff(id: string, sequence: number, forMs: number): Promise<void> {
    await this.scripts.run(PUT_OFF, {
      key: keys.sandbox(id),
      sequence: String(sequence),
      job: `sandbox ${id}`,
      forMs: forMs === Infinity ? undefined : forMs,
    });
  }
}
