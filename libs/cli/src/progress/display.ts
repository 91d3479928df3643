import { stripVTControlCharacters } from 'node:util';
import { printable } from '../output';
import { amountText, barLines, hasEnded, type Bar } from './bars';

const FRAME_MS = 100;
const MAX_ROWS = 20;
/** How often work in progress gets a line where there is no terminal. */
const PLAIN_INTERVAL_MS = 10_000;
const MAX_LINE_LENGTH = 16_384;
/** Sets a guest's lines apart, so that none can pass for the platform's. */
const GUEST_MARK = '  | ';
const [WRAP_OFF, WRAP_ON, ERASE_BELOW] = ['\x1b[?7l', '\x1b[?7h', '\x1b[J'];

type Screen = Pick<NodeJS.WriteStream, 'isTTY' | 'columns' | 'rows'> & {
  write(text: string): unknown;
};

/** Without colours and movements. Of a line that overwrites itself, only the last form is left. */
export function guestLine(raw: string): string {
  const forms = stripVTControlCharacters(raw).split('\r');
  const last = forms.findLast((form) => form !== '') ?? '';
  return `${GUEST_MARK}${printable(last.replaceAll('\t', '    '))}`.trimEnd();
}

/** Shows work in progress: lines, with bars below them on a terminal. No text can upset either. */
export class Display {
  private readonly isLive: boolean;
  private readonly ticker: NodeJS.Timeout;
  private readonly groups = new Map<string, Bar[]>();
  /** For each bar, what its last line said and when. */
  private told = new Map<string, { ended: boolean; atMs: number }>();
  private lines: string[] = [];
  private unfinished = '';
  private drawnRows = 0;
  private frame = 0;

  constructor(
    private readonly screen: Screen = process.stderr,
    term = process.env.TERM,
  ) {
    this.isLive = screen.isTTY === true && term !== 'dumb';
    this.ticker = setInterval(() => this.draw(), FRAME_MS).unref();
  }

  /** A message of the platform's. */
  line(text: string): void {
    this.endOutput();
    this.lines.push(printable(text));
  }

  /** Any piece of what a guest wrote. */
  output(text: string): void {
    const lines = (this.unfinished + text).split('\n');
    this.unfinished = lines.pop() ?? '';
    for (const line of lines) this.lines.push(guestLine(line));
    if (this.unfinished.length > MAX_LINE_LENGTH) this.endOutput();
  }

  /** Replaces the bars of one group. One that has ended leaves a line in its place. */
  bars(group: string, bars: Bar[]): void {
    if (bars.length > 0) this.groups.set(group, bars);
    else this.groups.delete(group);
    this.tell();
  }

  /** Writes all that is left, and takes the bars away. */
  close(): void {
    clearInterval(this.ticker);
    this.endOutput();
    this.groups.clear();
    this.draw();
  }

  draw(): void {
    const text = this.lines.map((line) => `${line}\n`).join('');
    this.lines = [];
    const live = this.isLive ? this.liveLines() : [];
    if (text === '' && live.length + this.drawnRows === 0) return;
    const erase = this.drawnRows > 0 ? `\r\x1b[${this.drawnRows}A${ERASE_BELOW}` : '';
    // With wrapping off a line takes one row, however wide its characters are.
    const below = live.length > 0 ? `${WRAP_OFF}${live.join('\n')}\n${WRAP_ON}` : '';
    this.screen.write(erase + text + below);
    this.drawnRows = live.length;
  }

  private liveLines(): string[] {
    // A terminal that was never given a size reports 0.
    const columns = this.screen.columns || 80;
    const rows = Math.min((this.screen.rows || 24) - 2, MAX_ROWS);
    const partial =
      this.unfinished === '' ? [] : [guestLine(this.unfinished).slice(0, columns - 1)];
    const bars = [...this.groups.values()].flat().filter((bar) => !hasEnded(bar));
    return [...partial, ...barLines(bars, columns, rows, this.frame++)];
  }

  /** A line when a bar ends, and with no terminal now and then while it runs. */
  private tell(): void {
    const now = performance.now();
    const told: typeof this.told = new Map();
    for (const [group, bars] of this.groups) {
      for (const bar of bars.filter(({ state }) => state !== 'waiting')) {
        const [key, ended] = [`${group} ${bar.id}`, hasEnded(bar)];
        const last = this.told.get(key) ?? { ended: false, atMs: now };
        const isDue = ended ? !last.ended : !this.isLive && now - last.atMs >= PLAIN_INTERVAL_MS;
        if (isDue) this.line(`${bar.label}: ${amountText(bar) || 'running'}`);
        told.set(key, isDue ? { ended, atMs: now } : last);
      }
    }
    this.told = told;
  }

  private endOutput(): void {
    if (this.unfinished !== '') this.lines.push(guestLine(this.unfinished));
    this.unfinished = '';
  }
}
