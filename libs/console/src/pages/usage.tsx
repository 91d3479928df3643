import type { UsageAmounts } from '@offshoot/contracts';
import { useState } from 'preact/hooks';
import { allPages, call } from '../shell/api';
import { useLoad } from '../shell/hooks';
import { count, dollars, duration, shown } from '../shell/text';
import { BarChart } from '../widgets/bar-chart';
import { Awaited } from '../widgets/notices';
import { Rows } from '../widgets/rows';

const EVERY_MS = 10_000;
const HOUR_MS = 3600_000;
/** `length` is of the start of an ISO time, which names a bar. */
const RANGES = {
  hour: {
    title: 'The last 24 hours',
    bars: 24,
    barMs: HOUR_MS,
    length: 13,
    labelOf: (at: string) => `${at.slice(11)}:00`,
  },
  day: {
    title: 'The last 30 days',
    bars: 30,
    barMs: 24 * HOUR_MS,
    length: 10,
    labelOf: (at: string) => at.slice(5),
  },
};
type Unit = keyof typeof RANGES;

const running = ({ runningSeconds }: UsageAmounts) => duration(1000 * runningSeconds);

async function load(unit: Unit, signal: AbortSignal) {
  const { bars, barMs, length } = RANGES[unit];
  const firstMs = (Math.floor(Date.now() / barMs) - bars + 1) * barMs;
  const from = new Date(firstMs).toISOString();
  const { rows, total, to } = await call('usage.report', { by: [unit], from }, signal);
  const pages = await allPages((after) =>
    call('usage.report', { by: ['template'], from, to, after }, signal),
  );
  const times = Array.from({ length: bars }, (_, n) =>
    new Date(firstMs + n * barMs).toISOString().slice(0, length),
  );
  return {
    total,
    overTime: times.map((at) => ({ at, row: rows.find(({ group }) => group[0]?.startsWith(at)) })),
    byTemplate: pages
      .flatMap((page) => page.rows)
      .sort((a, b) => Number(b.costUsd) - Number(a.costUsd)),
  };
}

export function Usage() {
  const [unit, setUnit] = useState<Unit>('hour');
  const loaded = useLoad((signal) => load(unit, signal), [unit], EVERY_MS);
  return (
    <>
      <div class="bar">
        <h1>Usage</h1>
        <select
          aria-label="Range"
          onChange={({ currentTarget }) => setUnit(currentTarget.value as Unit)}
        >
          {Object.entries(RANGES).map(([name, { title }]) => (
            <option value={name}>{title}</option>
          ))}
        </select>
        <span class="dim">Times are UTC.</span>
      </div>
      <Awaited loaded={loaded}>
        {({ total, overTime, byTemplate }) => {
          const barsOf = (read: (row: UsageAmounts) => number) =>
            overTime.map(({ at, row }) => ({
              label: RANGES[unit].labelOf(at),
              value: row ? read(row) : 0,
            }));
          return (
            <>
              <p role="status">
                <b>{dollars(total.costUsd)}</b>: {dollars(total.computeUsd)} for {running(total)} in{' '}
                {count(total.sandboxes)} sandboxes, and {dollars(total.storageUsd)} for storage.
              </p>
              <div class="cards">
                <BarChart title="Cost" bars={barsOf((it) => Number(it.costUsd))} format={dollars} />
                <BarChart
                  title="Running time"
                  bars={barsOf((it) => 1000 * it.runningSeconds)}
                  format={duration}
                />
              </div>
              <Rows
                label="By template"
                class="usage"
                headings={['Template', 'Sandboxes', 'Running time', 'Cost']}
                rows={byTemplate}
                empty="Nothing has run."
                keyOf={({ group }) => String(group[0])}
                onOpen={() => undefined}
                cellsOf={(it) => [
                  shown(it.group[0] ?? '(storage)'),
                  count(it.sandboxes),
                  running(it),
                  dollars(it.costUsd),
                ]}
              />
            </>
          );
        }}
      </Awaited>
    </>
  );
}
