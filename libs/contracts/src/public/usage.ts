import * as z from 'zod';
import { count, labels, reference, shape, templateReference, text, timestamp } from '../fields';
import { usd } from '../money';
import { inProject } from './access';
import { changes, reads } from './operation';

export const USAGE_GROUPS = [
  'project',
  'sandbox',
  'template',
  'hour',
  'day',
  'month',
  'group',
] as const;
export const LABEL_GROUP = 'label:';
export const MAX_REPORT_ROWS = 1000;

const prices = {
  /** The price of a size that `sizes` does not list is the sum of these two. */
  vcpuHourUsd: usd,
  memoryGibHourUsd: usd,
  /** A month is 730 hours. */
  storageGibMonthUsd: usd,
  sizes: z.array(z.strictObject({ ...shape.shape, hourUsd: usd })).max(64),
};

export const rateCard = z.object({ ...prices, from: timestamp });
export type RateCard = z.infer<typeof rateCard>;

const amounts = z.object({
  runningSeconds: z.number(),
  sandboxes: count,
  storageGibHours: z.number(),
  computeUsd: z.string(),
  storageUsd: z.string(),
  /** The sum of those two. */
  costUsd: z.string(),
});
export type UsageAmounts = z.infer<typeof amounts>;

const moment = z.union(
  [z.iso.datetime({ offset: true }), z.iso.date()],
  'must be a date such as 2026-03-01, or a time such as 2026-03-01T12:00:00Z',
);

const selection = z.strictObject({
  ...inProject,
  allProjects: z.boolean().default(false),
  /** Storage is a project's, so each of these four leaves it out. */
  sandboxId: reference.optional(),
  groupId: reference.optional(),
  template: templateReference.optional(),
  labels: labels.optional(),
  from: moment.optional(),
  /** Not included. */
  to: moment.optional(),
});
export type UsageSelection = z.output<typeof selection>;

function checkSelection(request: UsageSelection, context: z.RefinementCtx): void {
  const refuse = (field: string, message: string) =>
    context.addIssue({ code: 'custom', path: [field], message });
  const { allProjects, project, from, to } = request;
  if (allProjects && project !== undefined) refuse('allProjects', 'cannot go with "project"');
  if (from && to && Date.parse(from) > Date.parse(to)) refuse('from', 'is after "to"');
}

const group = text(134).refine(
  (by) => USAGE_GROUPS.some((each) => each === by) || (by.startsWith(LABEL_GROUP) && by.length > 6),
  `must be ${USAGE_GROUPS.join(', ')} or ${LABEL_GROUP}NAME`,
);

export const usageApi = {
  'usage.get': reads('metering', selection.superRefine(checkSelection), amounts),
  'usage.report': reads(
    'metering',
    selection
      .extend({
        by: z.array(group).min(1).max(4),
        limit: z.int().min(1).max(MAX_REPORT_ROWS).default(MAX_REPORT_ROWS),
        after: text(8192).optional(),
      })
      .superRefine(checkSelection),
    z.object({
      /** In order of `group`, which has a value for each of `by`. */
      rows: z.array(amounts.extend({ group: z.array(z.string().nullable()) })),
      /** Of all pages. */
      total: amounts,
      /** The end of the time that it covers. Later pages agree with this one if they give it. */
      to: timestamp,
      next: z.string().nullable(),
    }),
  ),
  /** Oldest first. The last is in force. */
  'rate.list': reads('metering', z.strictObject({}), z.object({ cards: z.array(rateCard) })),
  /** From now on. A price that is left out stays as it is. */
  'rate.set': changes('metering', z.strictObject(prices).partial(), rateCard),
};
