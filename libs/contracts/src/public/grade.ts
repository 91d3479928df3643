import * as z from 'zod';
import {
  absolutePath,
  count,
  digest,
  durationMs,
  encodedIn,
  encoding,
  guestPath,
  templateReference,
  text,
} from '../fields';
import { checkCommand, commandFields, execResult } from './command';
import { changes } from './operation';
import { queueMs } from './sandbox';

export const GRADER_PATH = '/grader';
export const REWARD_VARIABLE = 'OFFSHOOT_REWARD_FILE';
export const DEFAULT_GRADE_TIMEOUT_MS = 600_000;
export const MAX_GRADE_TIMEOUT_MS = 24 * 3600_000;
/** Of the files that a grade returns, in all. */
export const MAX_COLLECTED_BYTES = 256 * 1024;

const { pty, shell, ...verifier } = commandFields;

const hiddenFile = z
  .strictObject({
    /** Under `/grader`. */
    path: text(4000).refine(
      (path) => path.split('/').every((part) => !['', '.', '..'].includes(part)),
      'must be a relative path with no "." or ".."',
    ),
    data: z.string(),
    encoding: encoding.default('utf8'),
    mode: count.max(0o777).default(0o644),
  })
  .superRefine(encodedIn('data', 'encoding'));

const areApart = (paths: string[]) =>
  paths.every((path, at) =>
    paths.every((other, index) => index === at || !`${other}/`.startsWith(`${path}/`)),
  );
const APART = 'must not repeat a path, or have one inside another';

export const grade = z.object({
  ...execResult.omit({ commandId: true, step: true, stepFailure: true }).shape,
  /** Null after a platform fault, which has the outcome `sandbox_lost` and a `cause`. */
  reward: z.number().nullable(),
  outputs: z.array(
    z.object({
      path: z.string(),
      /** Base64. Null if there is no such file. */
      data: z.string().nullable(),
      sizeBytes: count,
      truncated: z.boolean(),
    }),
  ),
});
export type Grade = z.infer<typeof grade>;

export const gradeApi = {
  /** Runs a verifier in a throwaway copy that has no network. The sandbox itself is unchanged. */
  'sandbox.grade': changes(
    'gateway',
    z
      .strictObject({
        ...verifier,
        timeoutMs: durationMs.max(MAX_GRADE_TIMEOUT_MS).default(DEFAULT_GRADE_TIMEOUT_MS),
        /** Grades it as it was at this step. */
        step: count.optional(),
        /** What appears at `/grader`: an uploaded tar, and then these files. */
        archive: digest.optional(),
        files: z
          .array(hiddenFile)
          .max(1000)
          .refine((files) => areApart(files.map(({ path }) => path)), APART)
          .optional(),
        /** Lets the agent's processes go on in the copy, for a verifier that talks to them. */
        keepProcesses: z.boolean().default(false),
        /** Takes only these paths from it, into a fresh sandbox of `template`, or else of its own. */
        paths: z
          .array(absolutePath.refine((path) => path !== '/', 'must not be "/"'))
          .min(1)
          .max(64)
          .refine(areApart, APART)
          .optional(),
        template: templateReference.optional(),
        /** Files to return once the verifier has ended. */
        outputs: z.array(guestPath).max(16).optional(),
        queueMs,
      })
      .superRefine(checkCommand)
      .refine((r) => !(r.paths && r.keepProcesses), '"keepProcesses" cannot go with "paths"')
      .refine((r) => r.paths !== undefined || r.template === undefined, '"template" needs "paths"')
      .refine((r) => !r.env?.[REWARD_VARIABLE], `env: ${REWARD_VARIABLE} is set by the platform`),
    grade,
  ),
};
