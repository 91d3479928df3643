import * as z from 'zod';
import {
  count,
  digest,
  durationMs,
  reference,
  sizes,
  taggedName,
  templateReference,
  text,
  waitMs,
} from '../fields';
import { imageReport, job, jobLogEntry, jobState, jobTask } from './job-record';
import { changes, reads } from './operation';

export const MAX_PREPARE_IMAGES = 10_000;
export const DEFAULT_PREPARE_CONCURRENCY = 4;
export const MAX_PREPARE_CONCURRENCY = 16;
/** Far longer than any reference, so that a wrong entry gets a report and fails no other. */
export const MAX_PREPARE_ENTRY_LENGTH = 1024;

/** A registry's user and password, or a refresh token that a login gave. */
export const registryAuth = z.union([
  z.strictObject({ username: text(1024), password: text(16_384) }),
  z.strictObject({ identityToken: text(16_384) }),
]);
export type RegistryAuth = z.infer<typeof registryAuth>;
/** By the registry's host, with its port if it has one. */
export const registryAuths = z.record(text(260), registryAuth);
export type RegistryAuths = z.infer<typeof registryAuths>;

/** How long to wait for a job's end before answering. It goes on either way. */
const waitForEndMs = count.max(3600_000).default(0);

/** What a pull and a build may both say of the template that they make. */
export const templateOptions = {
  ...sizes.shape,
  /** Shell text that is left running in the snapshot. With null, not even ENTRYPOINT and CMD run. */
  start: text(16_384).min(1).nullish(),
  /** Shell text that is repeated until it exits with 0, before the snapshot. */
  ready: text(16_384).min(1).optional(),
  readyTimeoutMs: durationMs.max(3600_000).optional(),
  auths: registryAuths.optional(),
  waitMs: waitForEndMs,
};

const id = reference;

export const jobApi = {
  'template.pull': changes(
    'image-cache',
    z
      .strictObject({
        /** A reference to an image in a registry. */
        image: templateReference.optional(),
        /** An uploaded archive, or an uploaded manifest whose blobs are uploaded too. */
        upload: digest.optional(),
        /** Picks one image, by its name there, of an uploaded archive that holds several. */
        select: templateReference.optional(),
        /** The default is the canonical reference, or `upload:` and the digest's first 20 digits. */
        name: taggedName.optional(),
        /** Boots it now, not at the first create. The default is true only with `start` or `ready`. */
        boot: z.boolean().optional(),
        ...templateOptions,
      })
      .refine(
        (r) => (r.image === undefined) !== (r.upload === undefined),
        'give either "image" or "upload"',
      )
      .refine(
        (r) => r.select === undefined || (r.upload && r.name),
        '"select" goes with "upload" and "name"',
      )
      .refine(
        (r) => r.boot !== false || (r.start ?? r.ready) === undefined,
        '"start" and "ready" need a boot, so "boot" cannot be false',
      ),
    job,
  ),
  'template.prepare': changes(
    'image-cache',
    z.strictObject({
      /** References, or the names of images that are there. Repeats count once. */
      images: z.array(z.string().max(MAX_PREPARE_ENTRY_LENGTH)).min(1).max(MAX_PREPARE_IMAGES),
      boot: z.boolean().default(true),
      /** How many images are worked on at once. */
      concurrency: z.int().min(1).max(MAX_PREPARE_CONCURRENCY).default(DEFAULT_PREPARE_CONCURRENCY),
      /** What to boot. They do not become the templates' defaults. */
      ...sizes.shape,
      auths: registryAuths.optional(),
      waitMs: waitForEndMs,
    }),
    job,
  ),
  'job.get': reads('image-cache', z.strictObject({ id, waitMs: waitForEndMs }), job),
  /** Waits up to `waitMs` for anything new. */
  'job.read': reads(
    'image-cache',
    z.strictObject({
      id,
      /** The `next` of the page before. */
      offset: count.default(0),
      /** Its `nextReport`. */
      reportOffset: count.default(0),
      waitMs,
    }),
    z.object({
      job,
      log: z.array(jobLogEntry),
      next: count,
      /** Some of the log from `offset` on is no longer kept. Reports are never dropped. */
      dropped: z.boolean(),
      /** As they are now. */
      tasks: z.array(jobTask),
      /** In the order in which the images were finished. */
      reports: z.array(imageReport),
      nextReport: count,
      /** The job has ended, and this is the last page. */
      eof: z.boolean(),
    }),
  ),
  /** Newest first. */
  'job.list': reads(
    'image-cache',
    z.strictObject({
      state: jobState.optional(),
      limit: z.int().min(1).max(100).default(100),
      after: reference.optional(),
    }),
    z.object({ jobs: z.array(job), next: z.string().nullable() }),
  ),
  /** Answers once the job has ended. One that had ended stays as it is. */
  'job.cancel': changes('image-cache', z.strictObject({ id }), job),
};
