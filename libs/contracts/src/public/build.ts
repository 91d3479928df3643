import * as z from 'zod';
import {
  digest,
  durationMs,
  environment,
  guestPath,
  guestUser,
  taggedName,
  templateReference,
  text,
} from '../fields';
import { templateOptions } from './job';
import { job } from './job-record';
import { changes } from './operation';

export const MAX_DOCKERFILE_BYTES = 256 * 1024;
export const MAX_BUILD_STEPS = 1000;
export const DEFAULT_STEP_TIMEOUT_MS = 3600_000;

const step = <Type extends string, Fields extends z.ZodRawShape>(type: Type, fields: Fields) =>
  z.strictObject({
    type: z.literal(type),
    ...fields,
    /** Takes neither this step nor any later one from the cache. */
    noCache: z.boolean().default(false),
  });

/** What a Dockerfile's line would say, with no quoting: every text is taken as it stands. */
export const buildStep = z.discriminatedUnion('type', [
  step('run', {
    /** Shell text, or a program and its arguments. */
    command: z.union([text(100_000).min(1), z.array(text(100_000)).min(1).max(1024)]),
    /** For this step alone. */
    user: guestUser.optional(),
  }),
  step('copy', {
    /** Paths or globs in the context. */
    sources: z.array(guestPath).min(1).max(1024),
    destination: guestPath,
    /** `USER` or `USER:GROUP`, by name or number. */
    owner: guestUser.optional(),
    mode: z.int().min(0).max(0o7777).optional(),
    /** An uploaded tar to copy from, in place of the request's. */
    context: digest.optional(),
  }),
  step('env', {
    env: environment,
    /** Replaces `$NAME` and `${NAME}` in the values, as a Dockerfile does. */
    expand: z.boolean().default(false),
  }),
  step('workdir', { path: guestPath }),
  step('user', { user: guestUser }),
]);
export type BuildStep = z.output<typeof buildStep>;

const FOR_STEPS = ['steps', 'inherit'] as const;
const FOR_DOCKERFILES = ['args', 'target'] as const;

export const buildApi = {
  'template.build': changes(
    'image-cache',
    z
      .strictObject({
        name: taggedName,
        /** More tags for the same name. */
        tags: z
          .array(z.string().regex(/^\w[\w.-]{0,127}$/))
          .max(32)
          .default([]),
        dockerfile: text(MAX_DOCKERFILE_BYTES).optional(),
        /** Values for the Dockerfile's `ARG`s. */
        args: environment.optional(),
        /** The stage to build. The default is the last. */
        target: text(128).min(1).optional(),
        /** In place of a Dockerfile: a template, an image reference or `scratch`, and its steps. */
        from: templateReference.optional(),
        /** Takes the sizes, user, folder, `start` and `ready` of the template `from` as its defaults. */
        inherit: z.literal(true).optional(),
        steps: z.array(buildStep).max(MAX_BUILD_STEPS).optional(),
        /** An uploaded tar, plain or compressed, of the files that COPY and ADD take. */
        context: digest.optional(),
        /** Rules that replace those of the context's own `.dockerignore`. */
        dockerignore: text(64 * 1024).optional(),
        noCache: z.boolean().default(false),
        stepTimeoutMs: durationMs.max(24 * 3600_000).default(DEFAULT_STEP_TIMEOUT_MS),
        ...templateOptions,
      })
      .superRefine((request, context) => {
        const refuse = (message: string, ...path: string[]) =>
          context.addIssue({ code: 'custom', path, message });
        if ((request.dockerfile === undefined) === (request.from === undefined)) {
          refuse('give either "dockerfile", or "from" with its "steps"');
        } else if (request.from === undefined) {
          for (const field of FOR_STEPS.filter((each) => request[each] !== undefined)) {
            refuse('goes with "from", not with "dockerfile"', field);
          }
        } else {
          for (const field of FOR_DOCKERFILES.filter((each) => request[each] !== undefined)) {
            refuse('goes with "dockerfile", not with "from"', field);
          }
        }
      }),
    job,
  ),
};

/** Every upload that a build reads. */
export function buildContexts(request: { context?: string; steps?: BuildStep[] }): string[] {
  const ofSteps = (request.steps ?? []).map((each) => (each.type === 'copy' ? each.context : null));
  return [...new Set([request.context, ...ofSteps].filter((each) => typeof each === 'string'))];
}
