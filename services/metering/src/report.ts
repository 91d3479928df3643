import {
  LABEL_GROUP,
  MAX_PAGE_BYTES,
  OffshootError,
  type ResultOf,
  type UsageSelection,
} from '@offshoot/contracts';
import { Charges, type Charge } from './charges';
import type { Entry } from './entries';
import type { Horizon } from './horizon';
import { nameOfPeriod, PERIODS, splitBy, type Period } from './periods';
import { costOf, overlap, Sum } from './sum';
import type { Span, Tariff } from './tariff';

const MAX_GROUPS = 200_000;

const isPeriod = (by: string): by is Period => Object.hasOwn(PERIODS, by);
const labelOf = (labels: Record<string, string>, name: string) =>
  Object.hasOwn(labels, name) ? (labels[name] ?? null) : null;

function isSelected(charge: Charge, selection: UsageSelection) {
  const { sandboxId, groupId, template, labels = {} } = selection;
  const wanted = Object.entries(labels);
  if (!('run' in charge))
    return (sandboxId ?? groupId ?? template) === undefined && wanted.length === 0;
  const { run } = charge;
  return (
    (sandboxId ?? run.sandboxId) === run.sandboxId &&
    (groupId ?? run.groupId) === run.groupId &&
    (template ?? run.template) === run.template &&
    wanted.every(([name, value]) => labelOf(run.labels, name) === value)
  );
}

function groupOf(by: string, charge: Charge, part: Span): string | null {
  if (by === 'project') return charge.project;
  if (isPeriod(by)) return nameOfPeriod(by, part.fromMs);
  if (!('run' in charge)) return null;
  if (by === 'sandbox') return charge.run.sandboxId;
  if (by === 'group') return charge.run.groupId ?? null;
  if (by === 'template') return charge.run.template;
  return labelOf(charge.run.labels, by.slice(LABEL_GROUP.length));
}

/** Adds up entries, in all and by group. */
export class Report {
  private readonly charges = new Charges((charge) => this.add(charge));
  private readonly total = new Sum();
  /** By the group as JSON, which is also its place in the order. */
  private readonly sums = new Map<string, Sum>();
  private readonly span: Span;
  private readonly period: Period | undefined;

  constructor(
    private readonly selection: UsageSelection,
    private readonly by: string[],
    private readonly tariff: Tariff,
    private readonly horizon: Horizon,
  ) {
    const { from, to } = selection;
    this.span = { fromMs: from ? Date.parse(from) : 0, toMs: to ? Date.parse(to) : Infinity };
    this.period = (Object.keys(PERIODS) as Period[]).find((each) => by.includes(each));
  }

  take(entry: Entry): void {
    this.charges.take(entry);
  }

  /** Call it once, after the last entry. */
  finish({ limit = 0, after = '' }): ResultOf<'usage.report'> {
    for (const charge of this.charges.rest(this.horizon)) this.add(charge);
    const rest = [...this.sums].filter(([key]) => key > after).sort(([a], [b]) => (a < b ? -1 : 1));
    const rows = [];
    let bytes = 0;
    for (const [key, sum] of rest.slice(0, limit)) {
      const row = { group: JSON.parse(key) as (string | null)[], ...sum.amounts };
      if ((bytes += Buffer.byteLength(JSON.stringify(row))) > MAX_PAGE_BYTES) break;
      rows.push(row);
    }
    return {
      rows,
      total: this.total.amounts,
      to: new Date(Math.min(this.span.toMs, this.horizon.nowMs)).toISOString(),
      next: rows.length < rest.length ? (rest[rows.length - 1]?.[0] ?? null) : null,
    };
  }

  private add(charge: Charge): void {
    const within = isSelected(charge, this.selection) && overlap(charge, this.span);
    if (!within) return;
    for (const part of splitBy(this.period, within)) {
      const cost = costOf(this.tariff, charge, part);
      this.total.add(charge, part, cost);
      if (this.by.length > 0) this.sumOf(charge, part).add(charge, part, cost);
    }
  }

  private sumOf(charge: Charge, part: Span): Sum {
    const key = JSON.stringify(this.by.map((by) => groupOf(by, charge, part)));
    const sum = this.sums.get(key) ?? new Sum();
    if (this.sums.set(key, sum).size > MAX_GROUPS) {
      const message = `a report has at most ${MAX_GROUPS} rows: narrow it with "from" and "to"`;
      throw new OffshootError('too_large', message);
    }
    return sum;
  }
}
