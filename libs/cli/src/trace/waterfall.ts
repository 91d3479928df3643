import type { Span, Trace } from '@offshoot/sdk';
import { printable, sizeText } from '../output';

const COLUMNS = { least: 60, most: 140 };
const [SERVICE_WIDTH, TIME_WIDTH] = [14, 8];
/** So many siblings of one name, such as a fork's children, show as their slowest. */
const FOLD_FROM = 4;
const MAX_DEPTH = 8;
const PREFIX = /^offshoot\./;

interface Step {
  span: Span;
  children: Step[];
}

/** The times between which a request's bars are drawn. */
interface Scale {
  fromMs: number;
  toMs: number;
}

export function duration(ms: number): string {
  if (ms < 9.95) return `${ms.toFixed(1)} ms`;
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  return `${(ms / 1000).toFixed(ms < 99_995 ? 2 : 0)} s`;
}

function fact([name, value]: [string, Span['attributes'][string]]): string {
  const short = name.replace(PREFIX, '');
  if (typeof value !== 'number') return `${short}=${value}`;
  if (/bytes$/i.test(short)) return `${short}=${sizeText(value)}`;
  return `${short}=${Number.isInteger(value) ? value : value.toFixed(2)}`;
}

/** Exactly `width` characters. */
function cell(text: string, width: number): string {
  const characters = [...printable(text)];
  if (characters.length > width) return `${characters.slice(0, width - 1).join('')}…`;
  return characters.join('') + ' '.repeat(width - characters.length);
}

/** Fills lines with words, and breaks only a word that is longer than a line. */
function wrap(words: string[], indent: string, columns: number): string[] {
  const width = columns - indent.length;
  const pieces = words.flatMap(
    (word) => printable(word).match(RegExp(`.{1,${width}}`, 'gu')) ?? [],
  );
  const lines: string[] = [];
  for (const piece of pieces) {
    const last = lines.at(-1);
    if (last === undefined || last.length + 1 + piece.length > width) lines.push(piece);
    else lines[lines.length - 1] = `${last} ${piece}`;
  }
  return lines.map((line) => indent + line);
}

/** The spans as trees, in order of start. One whose parent is absent is a root. */
function forest(spans: Span[]): Step[] {
  const sorted = [...spans].sort((a, b) => a.startMs - b.startMs);
  const steps = new Map(
    sorted.map((span): [string, Step] => [span.spanId, { span, children: [] }]),
  );
  const roots: Step[] = [];
  for (const step of steps.values()) {
    (steps.get(step.span.parentSpanId ?? '')?.children ?? roots).push(step);
  }
  return roots;
}

const within = (step: Step): Span[] => [step.span, ...step.children.flatMap(within)];
const endMs = ({ startMs, durationMs }: Span) => startMs + durationMs;

/** Siblings in groups that show as one. A step that failed is never hidden. */
function fold(steps: Step[]): Step[][] {
  const groups = new Map<string, Step[]>();
  for (const step of steps) {
    const { service, nodeId, name, spanId } = step.span;
    const key = within(step).some(({ error }) => error) ? spanId : `${service} ${nodeId} ${name}`;
    groups.set(key, [...(groups.get(key) ?? []), step]);
  }
  const startOf = (group: Step[]) => group[0]?.span.startMs ?? 0;
  return [...groups.values()]
    .flatMap((group) => (group.length >= FOLD_FROM ? [group] : group.map((step) => [step])))
    .sort((a, b) => startOf(a) - startOf(b));
}

const slowest = (group: Step[]) =>
  group.reduce((a, b) => (b.span.durationMs > a.span.durationMs ? b : a));

/** Drawn in halves of a character. A step that runs past its request's end gets an arrow. */
function bar(span: Span, { fromMs, toMs }: Scale, width: number): string {
  const halves = 2 * (width - 1);
  const at = (ms: number) => Math.round(((ms - fromMs) / (toMs - fromMs || 1)) * halves);
  const first = span.startMs > toMs ? halves : Math.min(Math.max(0, at(span.startMs)), halves - 1);
  const end = Math.max(first + 1, at(endMs(span)));
  const covers = (half: number) => Number(half >= first && half < end);
  const cells = Array.from({ length: width - 1 }, (_, index) =>
    ' ╸╺━'.charAt(covers(2 * index) + 2 * covers(2 * index + 1)),
  );
  return cells.join('') + (end > halves ? '>' : '');
}

function draw(group: Step[], above: Span[], scale: Scale, columns: number): string[] {
  const { span, children } = slowest(group);
  const barWidth = Math.floor((columns - SERVICE_WIDTH - TIME_WIDTH - 3) * 0.42);
  const nameWidth = columns - SERVICE_WIDTH - TIME_WIDTH - 3 - barWidth;
  const indent = '  '.repeat(Math.min(above.length, MAX_DEPTH));
  const own = `${span.service}.`;
  const name = span.name.startsWith(own) ? span.name.slice(own.length) : span.name;
  const isOnNewNode = span.nodeId !== null && span.nodeId !== above.at(-1)?.nodeId;
  const row = [
    cell(`${indent}${name}${isOnNewNode ? ` @${span.nodeId}` : ''}`, nameWidth),
    cell(span.service, SERVICE_WIDTH),
    duration(span.durationMs).padStart(TIME_WIDTH),
    bar(span, scale, barWidth),
  ];

  const facts = Object.entries(span.attributes).map(fact);
  if (group.length > 1) facts.unshift(`(the slowest of ${group.length})`);
  if (!span.ended) facts.unshift('(still running)');
  const notes = wrap(facts, `${indent}  · `, columns);
  if (span.error) {
    const { code, message } = span.error;
    const isPassedOn = children.some((child) => child.span.error?.message === message);
    const text = isPassedOn ? `failed: ${code}` : `failed: ${code}: ${message}`;
    notes.push(...wrap(text.split(' '), `${indent}  ! `, columns));
  }
  const below = fold(children).flatMap((each) => draw(each, [...above, span], scale, columns));
  return [row.join(' ').trimEnd(), ...notes, ...below];
}

/**
 * A trace as lines of plain text. Each request has a scale of its own, since a start would be a
 * sliver beside the command that follows it.
 */
export function waterfall(trace: Trace, screenColumns = 80): string[] {
  const columns = Math.min(Math.max(screenColumns, COLUMNS.least), COLUMNS.most);
  const roots = forest(trace.spans);
  const zeroMs = roots[0]?.span.startMs ?? 0;
  const totalMs = roots.reduce((latest, { span }) => Math.max(latest, endMs(span) - zeroMs), 0);
  const lines = [printable(`trace ${trace.traceId}: ${duration(totalMs)}`)];
  for (const group of fold(roots)) {
    const { span } = slowest(group);
    const scale = { fromMs: span.startMs, toMs: endMs(span) };
    lines.push(
      '',
      `request at +${duration(span.startMs - zeroMs)}`,
      ...draw(group, [], scale, columns),
    );
  }
  const gaps = [
    ...(trace.cut > 0 ? [`The last ${trace.cut} spans did not fit the reply.`] : []),
    ...(trace.incomplete ? ['Some spans are missing: a service forgot them, or is away.'] : []),
  ];
  return gaps.length > 0 ? [...lines, '', ...gaps] : lines;
}
