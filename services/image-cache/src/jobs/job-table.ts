import { imageReport, job, OffshootError, type ImageReport, type Job } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';
import type { z } from 'zod';
import { PREFIX, runScript } from '../shared-state';

export const MAX_UNFINISHED = 256;

export interface JobRecord {
  project: string;
  job: Job;
  /** How often it was taken up again. Only a writer with the present number is heard. */
  restarts: number;
  /** Crashes since it last got anywhere or was stopped in good order. */
  strikes: number;
}

/** A record, and what its run needs. The order is encrypted, for its credentials and build arguments. */
export interface Claim extends JobRecord {
  sealedOrder: string;
  reports: ImageReport[];
}

/** Where an unfinished job stands. `replicaId` is empty while nobody runs it. */
export interface Standing {
  id: string;
  replicaId: string;
  restarts: number;
  isCancelled: boolean;
}

/**
 * `job:ID` is a hash, and `job-reports:ID` a running job's reports. `job-runners` has the replica of
 * each unfinished job. A project's ids are in `jobs-unfinished:PROJECT`, or by the time of their end
 * in `jobs-ended:PROJECT`; `job-projects` names the projects.
 */
const OF_JOB = `
local id = ARGV[1]
local key, reports, runners = PREFIX .. 'job:' .. id, PREFIX .. 'job-reports:' .. id, PREFIX .. 'job-runners'
`;
const AS_RUNNER = `${OF_JOB}
if redis.call('HGET', key, 'restarts') ~= ARGV[2] then return 0 end
if redis.call('HEXISTS', runners, id) == 0 then return 1 end
`;
/** A job that has ended already comes with the time of its end, as an earlier release stored it. */
const CREATE = `${OF_JOB}
local project, maker, endedMs = ARGV[2], ARGV[6], ARGV[8]
if redis.call('EXISTS', key) == 1 then
  return redis.call('HGET', key, 'maker') == maker and 'made' or 'known'
end
local unfinished = PREFIX .. 'jobs-unfinished:' .. project
if endedMs ~= '' then
  redis.call('ZADD', PREFIX .. 'jobs-ended:' .. project, endedMs, id)
elseif redis.call('SCARD', unfinished) >= ${MAX_UNFINISHED} then
  return 'full'
else
  redis.call('SADD', unfinished, id)
  redis.call('HSET', runners, id, ARGV[5])
end
redis.call('HSET', key, 'project', project, 'job', ARGV[3], 'order', ARGV[4], 'maker', maker,
  'restarts', ARGV[7], 'strikes', 0)
redis.call('SADD', PREFIX .. 'job-projects', project)
for i = 9, #ARGV do redis.call('RPUSH', reports, ARGV[i]) end
return 'made'`;
const TAKE = `${OF_JOB}
local runner, me = redis.call('HGET', runners, id), ARGV[3]
if not runner or redis.call('HGET', key, 'restarts') ~= ARGV[2] then return nil end
if runner ~= '' and runner ~= me and redis.call('EXISTS', PREFIX .. 'alive:' .. runner) == 1 then
  return nil
end
redis.call('HSET', runners, id, me)
redis.call('HINCRBY', key, 'restarts', 1)
redis.call('HINCRBY', key, 'strikes', 1)
return {redis.call('HMGET', key, 'project', 'job', 'restarts', 'strikes', 'order'),
  redis.call('LRANGE', reports, 0, -1)}`;
/** ARGV[4] says how many reports come before these, so that a repeat adds none twice. */
const REPORT = `${AS_RUNNER}
local from = 5 + redis.call('LLEN', reports) - tonumber(ARGV[4])
for i = math.max(5, from), #ARGV do redis.call('RPUSH', reports, ARGV[i]) end
redis.call('HSET', key, 'job', ARGV[3], 'strikes', 0)
return 1`;
const RELEASE = `${AS_RUNNER}
redis.call('HSET', runners, id, '')
redis.call('HSET', key, 'strikes', 0)
return 1`;
const END = `${AS_RUNNER}
local project = redis.call('HGET', key, 'project')
redis.call('HSET', key, 'job', ARGV[3])
redis.call('HDEL', key, 'order')
redis.call('HDEL', runners, id)
redis.call('DEL', reports)
redis.call('SREM', PREFIX .. 'jobs-unfinished:' .. project, id)
redis.call('ZADD', PREFIX .. 'jobs-ended:' .. project, ARGV[4], id)
return 1`;
const CANCEL = `${OF_JOB}
if redis.call('HEXISTS', runners, id) == 1 then redis.call('HSET', key, 'cancelled', 1) end`;
const REMOVE = `${OF_JOB}
redis.call('DEL', key)
redis.call('ZREM', PREFIX .. 'jobs-ended:' .. ARGV[2], id)`;
const READ = `${OF_JOB}
return {redis.call('HMGET', key, 'project', 'job', 'restarts', 'strikes'), redis.call('HGET', runners, id)}`;
const STANDINGS = `
local runners, all = redis.call('HGETALL', PREFIX .. 'job-runners'), {}
for i = 1, #runners, 2 do
  local fields = redis.call('HMGET', PREFIX .. 'job:' .. runners[i], 'restarts', 'cancelled')
  table.insert(all, {runners[i], runners[i + 1], fields[1], fields[2]})
end
return all`;
const LIST = `
local all = {}
for _, ids in ipairs({redis.call('SMEMBERS', PREFIX .. 'jobs-unfinished:' .. ARGV[1]),
    redis.call('ZRANGE', PREFIX .. 'jobs-ended:' .. ARGV[1], 0, -1)}) do
  for _, id in ipairs(ids) do table.insert(all, redis.call('HGET', PREFIX .. 'job:' .. id, 'job')) end
end
return all`;

type Fields = (string | null)[];

const json = (value: unknown) => JSON.stringify(value);
const endMsOf = ({ endedAt, createdAt }: Job) => Date.parse(endedAt ?? createdAt);

/** Every project's jobs, and who runs each, in Redis. A write that resolves with false came too late. */
export class JobTable {
  constructor(
    private readonly redis: Redis,
    private readonly log: Logger,
  ) {}

  /** False if it is there from another `maker`, which is any text that is new for each try. */
  async create(claim: Omit<Claim, 'strikes'>, replicaId: string, maker: string): Promise<boolean> {
    const { project, job, sealedOrder, restarts, reports } = claim;
    const fields = [job.id, project, json(job), sealedOrder, replicaId, maker];
    const endedMs = job.state === 'running' ? '' : endMsOf(job);
    const outcome = await this.run<string>(
      CREATE,
      ...fields,
      restarts,
      endedMs,
      ...reports.map(json),
    );
    if (outcome !== 'full') return outcome === 'made';
    throw new OffshootError(
      'limit_exceeded',
      `a project has at most ${MAX_UNFINISHED} unfinished jobs`,
    );
  }

  /** Null if its runner is alive, or another replica was first. */
  async take({ id, restarts }: Standing, replicaId: string): Promise<Claim | null> {
    const [fields, reports] =
      (await this.run<[Fields, string[]] | null>(TAKE, id, restarts, replicaId)) ?? [];
    const record = fields && this.recordOf(fields);
    if (!record) return null;
    return {
      ...record,
      sealedOrder: fields[4] ?? '',
      reports: this.parseAll(imageReport, reports),
    };
  }

  /** Adds the reports after the first `saved`, with the job that counts them. */
  report(record: JobRecord, reports: ImageReport[], saved: number): Promise<boolean> {
    return this.write(REPORT, record, json(record.job), saved, ...reports.slice(saved).map(json));
  }

  /** Whether the job is still this run's. */
  isHeld(record: JobRecord): Promise<boolean> {
    return this.write(`${AS_RUNNER} return 1`, record);
  }

  /** Leaves the job for any replica to take. */
  release(record: JobRecord): Promise<boolean> {
    return this.write(RELEASE, record);
  }

  end(record: JobRecord): Promise<boolean> {
    return this.write(END, record, json(record.job), endMsOf(record.job));
  }

  /** Asks whoever runs the job, now or later, to cancel it. */
  async cancel(id: string): Promise<void> {
    await this.run(CANCEL, id);
  }

  async read(id: string): Promise<(JobRecord & { replicaId: string }) | null> {
    const [fields, replicaId] = await this.run<[Fields, string | null]>(READ, id);
    const record = this.recordOf(fields);
    return record && { ...record, replicaId: replicaId ?? '' };
  }

  async standings(): Promise<Standing[]> {
    const all = await this.run<[string, string, string, string | null][]>(STANDINGS);
    return all.map(([id, replicaId, restarts, cancelled]) => ({
      id,
      replicaId,
      restarts: Number(restarts),
      isCancelled: cancelled !== null,
    }));
  }

  /** In no order. */
  async list(project: string): Promise<Job[]> {
    return this.parseAll(job, await this.run<Fields>(LIST, project));
  }

  /** The jobs that ended before `beforeMs`, or are not among their project's newest `kept`. */
  async *expired(beforeMs: number, kept: number): AsyncGenerator<{ project: string; id: string }> {
    for (const project of await viaRedis(this.redis.smembers(`${PREFIX}job-projects`))) {
      const key = `${PREFIX}jobs-ended:${project}`;
      const old = await viaRedis(this.redis.zrangebyscore(key, '-inf', beforeMs));
      const surplus = await viaRedis(this.redis.zrange(key, 0, `${-kept - 1}`));
      for (const id of new Set([...old, ...surplus])) yield { project, id };
    }
  }

  async remove(project: string, id: string): Promise<void> {
    await this.run(REMOVE, id, project);
  }

  private run<Result>(source: string, ...args: (string | number)[]): Promise<Result> {
    return runScript(this.redis, source, ...args);
  }

  private async write(source: string, { job, restarts }: JobRecord, ...args: (string | number)[]) {
    return (await this.run(source, job.id, restarts, ...args)) === 1;
  }

  private recordOf([project, text, restarts, strikes]: Fields): JobRecord | null {
    const [parsed] = this.parseAll(job, [text ?? null]);
    if (!project || !parsed) return null;
    return { project, job: parsed, restarts: Number(restarts), strikes: Number(strikes) };
  }

  /** One that is damaged, or from a newer release, must not take every job with it. */
  private parseAll<T>(schema: z.ZodType<T>, texts: Fields = []): T[] {
    return texts.flatMap((text) => {
      try {
        return text === null ? [] : [schema.parse(JSON.parse(text))];
      } catch (err) {
        this.log.warn({ err }, 'a stored part of a job cannot be read, and is passed over');
        return [];
      }
    });
  }
}
