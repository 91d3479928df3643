import { randomUUID } from 'node:crypto';
import { json } from 'node:stream/consumers';
import {
  DEFAULT_DISK_MIB,
  noSuch,
  openReply,
  sizes,
  taggedName,
  upload,
  withoutTag,
  type Job,
} from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { LRUCache } from 'lru-cache';
import * as z from 'zod';
import { inRedis } from '../../access/places';
import { RULES } from '../../access/rules';
import { grantOf } from '../../access/tokens';
import { admitToken, type E2bParts } from '../parts';
import { ourName, ourTag } from '../wire';
import { buildOf, recipe } from './build-steps';
import { refused, wholeNumber, type Asked, type Routes } from './route';

/** As long as a job is. */
const KEPT_SECONDS = 7 * 24 * 3600;
const UPLOAD_URL_MS = 3600_000;
const STATUSES = { running: 'building', succeeded: 'ready', failed: 'error', cancelled: 'error' };

/** A stored format: what E2B's first request for a build said, and the job that its second made. */
const storedBuild = z.object({
  version: z.literal(1),
  name: z.string(),
  tags: z.array(z.string()),
  sizes,
  started: z.object({ jobId: z.string(), ownSteps: z.number() }).nullable(),
});
type Build = z.infer<typeof storedBuild>;

const wanted = z.strictObject({
  name: taggedName,
  tags: z.array(z.string()).max(32).default([]),
  cpuCount: sizes.shape.vcpus,
  memoryMB: sizes.shape.memoryMib,
  minFreeDiskMb: z
    .int()
    .min(0)
    .max(1000 * 1024)
    .optional(),
  maxCpuCount: refused("a sandbox's size is fixed"),
  maxMemoryMB: refused("a sandbox's size is fixed"),
});

const fileSubject = (hash: string) => ['build-file', hash];

/** The SDK counts the caller's steps alone, and points to the line of the one that failed. */
function reasonOf({ error, state }: Job, ownSteps: number) {
  const message = error?.message ?? `the build was ${state}`;
  const [found, number] = /\bstep (\d+)/.exec(message) ?? [];
  if (found === undefined) return { message, step: /^from\b/i.test(message) ? 'base' : 'finalize' };
  const step = Number(number) - ownSteps;
  return {
    message: message.replace(found, step > 0 ? `step ${step}` : 'adding the account "user"'),
    step: step > 0 ? `${step}` : 'base',
  };
}

export function buildRoutes(parts: E2bParts): Routes {
  const { redis, tokens, guard, transfers, publicUrl } = parts;
  /** By `JOB COUNT`: our offset after so many entries of its log. It only saves reading them again. */
  const offsets = new LRUCache<string, number>({ max: 10_000 });

  const keep = (key: string, value: string) => viaRedis(redis.set(key, value, 'EX', KEPT_SECONDS));
  const save = ({ principal }: Asked, id: string, build: Build) =>
    keep(inRedis.e2bBuild(principal.project, id), JSON.stringify(build));

  async function load({ principal, id, part }: Asked): Promise<Build> {
    const found = await viaRedis(redis.get(inRedis.e2bBuild(principal.project, part)));
    const build = found === null ? undefined : storedBuild.parse(JSON.parse(found));
    if (build && withoutTag(build.name) === id) return build;
    throw noSuch('build', part);
  }

  async function uploadOf({ principal, call }: Asked, hash: string): Promise<string | undefined> {
    const digest = await viaRedis(redis.get(inRedis.e2bFile(principal.project, hash)));
    const { missing } = await call('upload.missing', { digests: digest === null ? [] : [digest] });
    return digest !== null && missing.length === 0 ? digest : undefined;
  }

  /** Up to a page of the log's entries, from the one of this number on. */
  async function readLog({ call }: Asked, id: string, from: number) {
    const known = offsets.get(`${id} ${from}`);
    for (let [count, offset] = known === undefined ? [0, 0] : [from, known]; ;) {
      const { job, log, next } = await call('job.read', { id, offset });
      const entries = log.slice(from - count);
      [count, offset] = [count + log.length, next];
      offsets.set(`${id} ${count}`, offset);
      if (entries.length > 0 || log.length === 0) return { job, entries };
    }
  }

  return {
    async 'POST /v3/templates'(asked) {
      guard.permit(asked.principal, 'template.build', RULES['template.build']);
      const {
        name,
        tags,
        cpuCount: vcpus,
        memoryMB: memoryMib,
        minFreeDiskMb,
      } = await asked.body(wanted);
      const [templateID = '', ...own] = name.split(':');
      const given = [...new Set([...own, ...tags])];
      const [first = 'default', ...others] = given;
      const diskMib = minFreeDiskMb === undefined ? undefined : DEFAULT_DISK_MIB + minFreeDiskMb;
      const buildID = randomUUID();
      await save(asked, buildID, {
        version: 1,
        name: ourName(`${templateID}:${first}`),
        tags: others.map(ourTag),
        sizes: { vcpus, memoryMib, diskMib },
        started: null,
      });
      const names = [templateID];
      return [
        202,
        { templateID, buildID, tags: [first, ...others], names, aliases: names, public: false },
      ];
    },

    async 'GET /templates/:id/files/:part'(asked) {
      const { id, part: hash, principal } = asked;
      const token = tokens.sign(fileSubject(hash), grantOf(principal, UPLOAD_URL_MS));
      const path = ['templates', id, 'files', hash].map(encodeURIComponent).join('/');
      const present = (await uploadOf(asked, hash)) !== undefined;
      return [201, { present, url: `${publicUrl}/${path}?token=${token}` }];
    },

    'PUT /templates/:id/files/:part': {
      admit: ({ params, query: { token } }) =>
        admitToken(
          parts,
          fileSubject(params.part as string),
          typeof token === 'string' ? token : '',
        ),
      async handle({ principal, part: hash, request: body, response: client }) {
        const { digest } = await transfers.upload(
          'uploadByDigest',
          { principal, query: '', client, body, length: body.get('content-length') },
          async (answer) => openReply(await json(answer), upload),
        );
        await keep(inRedis.e2bFile(principal.project, hash), digest);
        return [200];
      },
    },

    async 'POST /v2/templates/:id/builds/:part'(asked) {
      const [given, build] = await Promise.all([asked.body(recipe), load(asked)]);
      // The SDKs repeat this request after a broken connection.
      if (build.started) return [202];
      const contexts = new Map<string, string>();
      for (const hash of new Set(given.steps.flatMap(({ filesHash }) => filesHash ?? []))) {
        const digest = await uploadOf(asked, hash);
        if (digest !== undefined) contexts.set(hash, digest);
      }
      const { request, ownSteps } = buildOf(given, contexts);
      const { name, tags } = build;
      const job = await asked.call('template.build', { ...request, name, tags, ...build.sizes });
      await save(asked, asked.part, { ...build, started: { jobId: job.id, ownSteps } });
      return [202];
    },

    async 'GET /templates/:id/builds/:part/status'(asked) {
      const { logsOffset, limit } = asked.query({
        logsOffset: wholeNumber.default(0),
        limit: wholeNumber.pipe(z.int().min(1)).optional(),
      });
      const { started } = await load(asked);
      const names = { templateID: asked.id, buildID: asked.part };
      if (!started) return [200, { ...names, status: 'waiting', logs: [], logEntries: [] }];
      const { job, entries } = await readLog(asked, started.jobId, logsOffset);
      const logs = entries.slice(0, limit).map(({ text }) => text.trimEnd());
      const timestamp = job.endedAt ?? new Date().toISOString();
      const status = STATUSES[job.state];
      return [
        200,
        {
          ...names,
          status,
          logs,
          logEntries: logs.map((message) => ({ timestamp, level: 'info', message })),
          reason: status === 'error' ? reasonOf(job, started.ownSteps) : undefined,
        },
      ];
    },
  };
}
