import { stringify } from 'csv-stringify/sync';

/** Control characters, and those that reorder or break a line. */
const UNSAFE = /[\p{Cc}\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;

const escape = (character: string) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`;

/** Makes text from a guest, a label or a server harmless to a terminal. */
export const printable = (text: string): string => text.replace(UNSAFE, escape);

/** JSON leaves some control characters as they are. Escaped, they parse to the same value. */
export const toJson = (value: unknown): string =>
  JSON.stringify(value, null, 2).split('\n').map(printable).join('\n');

export type Cell = string | number | null;

/** Aligned columns. Null shows as a dash. */
export function table(rows: Cell[][]): string[] {
  const cells = rows.map((row) => row.map((cell) => printable(String(cell ?? '-'))));
  const widths: number[] = [];
  for (const row of cells) {
    row.forEach((cell, column) => (widths[column] = Math.max(widths[column] ?? 0, cell.length)));
  }
  return cells.map((row) =>
    row
      .map((cell, column) => cell.padEnd(widths[column] ?? 0))
      .join('  ')
      .trimEnd(),
  );
}

/** Text that a spreadsheet would run as a formula gets an apostrophe first. Null is an empty field. */
export const csv = (rows: Cell[][]): string =>
  stringify(rows, { escape_formulas: true, cast: { string: printable } });

export interface JsonFlag {
  json?: boolean;
}

/** Prints a command's result on stdout: `value` with `--json`, or else `lines`. */
export function printResult({ json }: JsonFlag, value: unknown, lines: string[]): void {
  const shown = json ? [toJson(value)] : lines.map(printable);
  if (shown.length > 0) process.stdout.write(`${shown.join('\n')}\n`);
}

/** Progress and errors go to stderr. */
export function note(message: string): void {
  process.stderr.write(`offshoot: ${printable(message)}\n`);
}

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];

export function sizeText(bytes: number): string {
  let power = 0;
  while (bytes / 1024 ** power >= 999.95 && power < UNITS.length - 1) power++;
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${UNITS[power]}`;
}
