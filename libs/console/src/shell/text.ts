/** Control characters but tab and line feed, and those that reorder text. */
const HIDDEN = /[^\P{Cc}\t\n]|[\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;
const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];

/** Text from a guest or a user, with nothing in it that could pass for other text. */
export const shown = (text: string) =>
  text
    .replaceAll('\r\n', '\n')
    .replace(HIDDEN, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, '0')}`);

export function size(bytes: number): string {
  const unit = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** unit;
  return `${amount.toFixed(unit > 0 && amount < 10 ? 1 : 0)} ${UNITS[unit]}`;
}

export const mib = (amount: number) => size(amount * 2 ** 20);

export function duration(ms: number): string {
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7200_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3600_000).toFixed(1)} h`;
}

export function dollars(amount: string | number): string {
  const value = Number(amount);
  return `$${value.toFixed(value === 0 || value >= 1 ? 2 : 4)}`;
}

export const percent = (part: number, whole: number) =>
  whole > 0 ? `${((100 * part) / whole).toFixed(0)}%` : '–';

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: 'short', timeStyle: 'medium' });
export const moment = (at: string | number) => dates.format(new Date(at));
export const count = (amount: number) => amount.toLocaleString('en');
export const labelsOf = (labels: Record<string, string>) =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(' ');
