import type { JobTask } from '@offshoot/sdk';
import { printable, sizeText } from '../output';

const BAR_WIDTH = 22;
const AMOUNT_WIDTH = 21;
const MIN_LABEL_WIDTH = 16;
const MAX_LABEL_WIDTH = 64;

/** What a bar shows. `text` takes the place of the amount in bytes. */
export type Bar = JobTask & { text?: string };

export const hasEnded = ({ state }: Bar) => state === 'done' || state === 'cached';

export function amountText({ state, doneBytes, totalBytes, text }: Bar): string {
  if (text !== undefined) return text;
  if (state === 'waiting' || state === 'cached') return state;
  if (state === 'done') return totalBytes ? `done, ${sizeText(totalBytes)}` : 'done';
  if (totalBytes) return `${sizeText(doneBytes)} / ${sizeText(totalBytes)}`;
  return doneBytes > 0 ? sizeText(doneBytes) : '';
}

/** Cuts from the middle, since references differ at their ends. */
function fit(label: string, width: number): string {
  const characters = [...label];
  if (characters.length <= width) return label + ' '.repeat(width - characters.length);
  const head = Math.floor((width - 1) / 2);
  const tail = characters.slice(characters.length - (width - 1 - head));
  return `${characters.slice(0, head).join('')}…${tail.join('')}`;
}

/** Work of unknown size shows a mark that moves with `frame`. */
function gauge(bar: Bar, frame: number): string {
  const width = BAR_WIDTH - 2;
  const { state, doneBytes, totalBytes } = bar;
  let filling = hasEnded(bar) ? '='.repeat(width) : '';
  if (state === 'running' && totalBytes) {
    const share = Math.min(Math.max(doneBytes / totalBytes, 0), 1);
    filling = `${'='.repeat(Math.floor(share * width))}>`.slice(0, width);
  } else if (state === 'running') {
    const span = width - 3;
    filling = `${' '.repeat(span - Math.abs((frame % (2 * span)) - span))}<=>`;
  }
  return `[${filling.padEnd(width)}]`;
}

/** At most `rows` lines of under `columns` characters. If room is short, running work is shown. */
export function barLines(bars: Bar[], columns: number, rows: number, frame = 0): string[] {
  const rank = (bar: Bar) => (bar.state === 'running' ? 0 : 1);
  const room = bars.length <= rows ? rows : Math.max(rows - 1, 0);
  const chosen = new Set(bars.toSorted((a, b) => rank(a) - rank(b)).slice(0, room));
  const shown = bars.filter((bar) => chosen.has(bar));

  const hasGauge = columns > MIN_LABEL_WIDTH + BAR_WIDTH + AMOUNT_WIDTH + 2;
  const spare = columns - 2 - AMOUNT_WIDTH - (hasGauge ? BAR_WIDTH + 1 : 0);
  const longest = Math.max(...shown.map(({ label }) => printable(label).length), 1);
  const width = Math.min(longest, MAX_LABEL_WIDTH, Math.max(spare, MIN_LABEL_WIDTH));
  const lines = shown.map((bar) =>
    [fit(printable(bar.label), width), ...(hasGauge ? [gauge(bar, frame)] : []), amountText(bar)]
      .join(' ')
      .trimEnd(),
  );
  if (shown.length < bars.length && rows > 0) lines.push(`and ${bars.length - shown.length} more`);
  return lines.map((line) => [...line].slice(0, Math.max(columns - 1, 0)).join(''));
}
