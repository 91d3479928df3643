import type { Span } from './tariff';

/** Calendar periods in UTC, finest first, by how much of an ISO time names one. */
export const PERIODS = { hour: 13, day: 10, month: 7 };
export type Period = keyof typeof PERIODS;

export const nameOfPeriod = (period: Period, ms: number) =>
  new Date(ms).toISOString().slice(0, PERIODS[period]) + (period === 'hour' ? ':00Z' : '');

/** The period that holds this moment. */
export function periodAt(period: Period, ms: number): Span {
  if (period === 'month') {
    const [year, month] = [new Date(ms).getUTCFullYear(), new Date(ms).getUTCMonth()];
    return { fromMs: Date.UTC(year, month), toMs: Date.UTC(year, month + 1) };
  }
  const lengthMs = (period === 'day' ? 24 : 1) * 3600_000;
  const fromMs = Math.floor(ms / lengthMs) * lengthMs;
  return { fromMs, toMs: fromMs + lengthMs };
}

export function* splitBy(period: Period | undefined, span: Span): Generator<Span> {
  let { fromMs } = span;
  do {
    const toMs = Math.min(span.toMs, period ? periodAt(period, fromMs).toMs : Infinity);
    yield { fromMs, toMs };
    fromMs = toMs;
  } while (fromMs < span.toMs);
}
