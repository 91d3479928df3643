import * as z from 'zod';
import { errorBody } from '../errors';
import {
  count,
  durationMs,
  environment,
  labels,
  MAX_WAIT_MS,
  name,
  reference,
  sizes,
  templateReference,
  timestamp,
} from '../fields';
import { usd } from '../money';
import { checkCommand, commandFields, DEFAULT_EXEC_TIMEOUT_MS, execResult } from './command';
import { membership } from './membership';
import { changes, reads } from './operation';
import { confining, DEFAULT_TIMEOUT_MS, MAX_QUEUE_MS, sandboxState } from './sandbox';
import { MAX_SANDBOX_SECRETS } from './secret';
import { historyRequest } from './step';
import { mountsRequest } from './volume';

export const MAX_GROUP_SIZE = 1000;
export const MAX_SEED = 2 ** 32 - 1;
export const DEFAULT_GROUP_QUEUE_MS = 60_000;

export const groupSummary = z.object({
  id: z.string(),
  /** A `spent` group's members are parked, and wake only once its budget is raised. */
  state: z.enum(['running', 'spent', 'deleting', 'deleted']),
  project: z.string(),
  count,
  template: z.string(),
  /** The sandbox that its members are copies of. */
  parentId: z.string().nullable(),
  /** Its members' seeds follow from this. */
  seed: count,
  replace: z.boolean(),
  labels: z.record(z.string(), z.string()),
  /** When it is deleted. */
  deadline: timestamp.nullable(),
  budgetUsd: z.string().nullable(),
  /** Why the platform stopped or deleted it. */
  cause: z.string().nullable(),
  createdAt: timestamp,
});
export type GroupSummary = z.infer<typeof groupSummary>;

export const group = groupSummary.extend({
  /** By index. Here `id` is the sandbox's. */
  members: z.array(
    membership.extend({ state: sandboxState, parked: z.boolean(), nodeId: z.string().nullable() }),
  ),
});
export type Group = z.infer<typeof group>;

export const memberResult = membership.extend({
  /** One of these two is null. */
  result: execResult.nullable(),
  error: errorBody.nullable(),
});
export type MemberResult = z.infer<typeof memberResult>;

const id = reference;
const OF_TEMPLATES = ['vcpus', 'memoryMib', 'diskMib', 'secrets', 'volumes'] as const;

export const groupApi = {
  /** Starts all of `count` sandboxes from one state, or none. */
  'group.create': changes(
    'scheduler',
    z
      .strictObject({
        count: z.int().min(1).max(MAX_GROUP_SIZE),
        /** Exactly one of these two: a template or a snapshot, or a sandbox to copy. */
        template: templateReference.optional(),
        from: reference.optional(),
        step: count.optional(),
        ...sizes.shape,
        secrets: z.array(name).max(MAX_SANDBOX_SECRETS).optional(),
        volumes: mountsRequest.optional(),
        env: environment.optional(),
        labels: labels.optional(),
        ...confining,
        history: historyRequest.optional(),
        seed: count.max(MAX_SEED).optional(),
        /** Starts a lost member anew even after its first command. */
        replace: z.boolean().default(false),
        timeoutMs: durationMs.nullable().default(DEFAULT_TIMEOUT_MS),
        budgetUsd: usd.nullable().default(null),
        queueMs: count.max(MAX_QUEUE_MS).default(DEFAULT_GROUP_QUEUE_MS),
      })
      .superRefine((request, context) => {
        const refuse = (message: string) => context.addIssue({ code: 'custom', message });
        const { template, from, step, volumes } = request;
        if ((template === undefined) === (from === undefined)) {
          return refuse('give exactly one of "template" and "from"');
        }
        if (from === undefined && step !== undefined) refuse('"step" needs "from"');
        const fixed = OF_TEMPLATES.find((field) => request[field] !== undefined);
        if (from !== undefined && fixed) refuse(`"${fixed}" cannot go with "from"`);
        if (volumes?.some(({ mode }) => mode === 'write')) {
          refuse('volumes: a volume has one writer, so members take the mode "read" or "copy"');
        }
      }),
    group,
  ),
  'group.get': reads('scheduler', z.strictObject({ id }), group),
  /** Oldest first. */
  'group.list': reads(
    'scheduler',
    z.strictObject({ limit: z.int().min(1).max(100).default(100), after: reference.optional() }),
    z.object({ groups: z.array(groupSummary), next: z.string().nullable() }),
  ),
  /** A timeout counts from now. */
  'group.update': changes(
    'scheduler',
    z
      .strictObject({
        id,
        timeoutMs: durationMs.nullable().optional(),
        budgetUsd: usd.nullable().optional(),
      })
      .refine(
        (r) => r.timeoutMs !== undefined || r.budgetUsd !== undefined,
        'give "timeoutMs" or "budgetUsd"',
      ),
    groupSummary,
  ),
  'group.delete': changes('scheduler', z.strictObject({ id }), groupSummary),
  /**
   * Runs a command on every member, and gives the results as they come. Repeat the request with
   * `after` set to `next`, until that is null.
   */
  'group.exec': changes(
    'gateway',
    z
      .strictObject({
        ...commandFields,
        timeoutMs: durationMs.default(DEFAULT_EXEC_TIMEOUT_MS),
        skipStep: z.boolean().optional(),
        /** How long a page waits for its first result. */
        waitMs: count.max(MAX_WAIT_MS).default(30_000),
        after: z
          .string()
          .regex(/^[0-9a-f]{20}\.\d{1,15}\.[\w-]{1,200}$/, 'must be the "next" of a page')
          .optional(),
      })
      .superRefine(checkCommand),
    z.object({ results: z.array(memberResult), next: z.string().nullable() }),
  ),
};
