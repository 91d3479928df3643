import { formatUsd, type Picodollars, type UsageAmounts } from '@offshoot/contracts';
import type { Charge } from './charges';
import type { Span, Tariff } from './tariff';

const MICRO_GIB_HOUR = (2n ** 30n * 3_600_000n) / 1_000_000n;

/** The part of a charge that lies in a span, if any does. A run of no length lies where it began. */
export function overlap(charge: Span, span: Span): Span | undefined {
  const [fromMs, toMs] = [Math.max(charge.fromMs, span.fromMs), Math.min(charge.toMs, span.toMs)];
  const isInstant = charge.fromMs === charge.toMs && fromMs === toMs && toMs < span.toMs;
  return fromMs < toMs || isInstant ? { fromMs, toMs } : undefined;
}

export const costOf = (tariff: Tariff, charge: Charge, part: Span): Picodollars =>
  'run' in charge
    ? tariff.compute(charge.run, charge.fromMs, part)
    : tariff.storage(charge.bytes, charge.fromMs, part);

/** One line of a report. */
export class Sum {
  private runningMs = 0;
  private readonly sandboxes = new Set<string>();
  private byteMs = 0n;
  private compute: Picodollars = 0n;
  private storage: Picodollars = 0n;

  add(charge: Charge, { fromMs, toMs }: Span, cost: Picodollars): void {
    if ('run' in charge) {
      this.runningMs += toMs - fromMs;
      this.sandboxes.add(charge.run.sandboxId);
      this.compute += cost;
    } else {
      this.byteMs += BigInt(charge.bytes) * BigInt(toMs - fromMs);
      this.storage += cost;
    }
  }

  get amounts(): UsageAmounts {
    return {
      runningSeconds: this.runningMs / 1000,
      sandboxes: this.sandboxes.size,
      storageGibHours: Number(this.byteMs / MICRO_GIB_HOUR) / 1e6,
      computeUsd: formatUsd(this.compute),
      storageUsd: formatUsd(this.storage),
      costUsd: formatUsd(this.compute + this.storage),
    };
  }
}
