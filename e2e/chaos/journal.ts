import { appendFileSync } from 'node:fs';
import { Violation } from './model/violation';

export type Counts = Record<string, number>;

export interface Report {
  seed: number;
  seconds: number;
  disks: string;
  faults: Counts;
  /** Those that were acknowledged. */
  operations: Counts;
  /** What was checked, such as checksums. */
  checks: Counts;
  /** The failed tries of calls, by code. */
  errors: Counts;
  /** `WHAT, after FAULT`. */
  excused: Counts;
  violations: string[];
}

type Table = 'faults' | 'operations' | 'checks' | 'errors' | 'excused';

/** All that happened in a run: a line each in a file, and counts for the report. */
export class Journal {
  readonly report: Report;
  private readonly startedMs = Date.now();

  constructor(
    private readonly file: string,
    seed: number,
  ) {
    const tables = { faults: {}, operations: {}, checks: {}, errors: {}, excused: {} };
    this.report = { seed, seconds: 0, disks: '', ...tables, violations: [] };
  }

  note(text: string): void {
    this.report.seconds = Math.round((Date.now() - this.startedMs) / 1000);
    appendFileSync(this.file, `${new Date().toISOString()} ${text}\n`);
  }

  /** Notes it, and shows it as progress. */
  say(text: string): void {
    this.note(text);
    console.error(`${`${this.report.seconds}`.padStart(4)} s  ${text}`);
  }

  count(table: Table, name: string, by = 1): void {
    this.report[table][name] = (this.report[table][name] ?? 0) + by;
  }

  /** The run goes on, to find what else is wrong. */
  fail(error: unknown, subject?: string): void {
    const rule = error instanceof Violation ? error.rule : 'harness';
    const text = `${rule}: ${subject ? `${subject}: ` : ''}${(error as Error).message}`;
    if (this.report.violations.includes(text)) return;
    this.report.violations.push(text);
    this.say(`VIOLATION ${text}`);
    if (!(error instanceof Violation)) this.note((error as Error).stack ?? '');
  }
}

export const total = (counts: Counts) => Object.values(counts).reduce((sum, n) => sum + n, 0);

export function describeReport(report: Report): string {
  const table = (title: string, counts: Counts) => [
    `\n${title}: ${total(counts)}`,
    ...Object.entries(counts)
      .sort()
      .map(([name, count]) => `${`${count}`.padStart(7)}  ${name}`),
  ];
  return [
    `Seed ${report.seed}, ${report.seconds} s, disks: ${report.disks}`,
    ...table('Faults', report.faults),
    ...table('Acknowledged operations', report.operations),
    ...table('Checks', report.checks),
    ...table('Failed tries', report.errors),
    ...table('Excused', report.excused),
    `\nViolations: ${report.violations.length}`,
    ...report.violations.map((text) => `  ${text}`),
  ].join('\n');
}
