import { hash } from 'node:crypto';

const sorted = (_key: string, value: unknown) =>
  value !== null && typeof value === 'object' && !Array.isArray(value)
    ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
    : value;

/** The same for the same JSON, in whatever order its fields were written. Stored keys are made of it. */
export const fingerprintOf = (...values: unknown[]): string =>
  hash('sha256', JSON.stringify(values, sorted));
