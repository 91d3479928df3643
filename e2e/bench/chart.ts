const PARTS = {
  doors: ['Client, NATS and gateway', '#4e79a7'],
  scheduler: ['Scheduler and its two synced writes', '#76b7b2'],
  node: ['vm-host and blockd', '#59a14f'],
  vmm: ['The VMM loads its state', '#edc948'],
  guest: ['The guest answers', '#f28e2b'],
} as const;

/** Milliseconds. */
export type Parts = Partial<Record<keyof typeof PARTS, number>>;

export interface Bar {
  name: string;
  parts: Parts;
}

const [WIDTH, LEFT, RIGHT, TOP, ROW, LEGEND_ROW] = [720, 130, 70, 36, 30, 18];

const totalOf = ({ parts }: Bar) => Object.values(parts).reduce((sum, ms) => sum + ms, 0);
const text = (x: number, y: number, words: string, anchor = 'start') =>
  `<text x="${x.toFixed(1)}" y="${y}" text-anchor="${anchor}">${words}</text>`;
const box = (x: number, y: number, width: number, height: number, fill: string) =>
  `<rect x="${x.toFixed(1)}" y="${y}" width="${width.toFixed(1)}" height="${height}" fill="${fill}"/>`;

/** Where each kind of start spends its time, as SVG. */
export function chartOf(bars: Bar[], mode: string): string {
  const scale = (WIDTH - LEFT - RIGHT) / Math.max(1, ...bars.map(totalOf));
  const kinds = Object.entries(PARTS) as [keyof Parts, readonly [string, string]][];
  const rows = bars.flatMap((bar, index) => {
    const y = TOP + index * ROW;
    let x = LEFT;
    const boxes = kinds.flatMap(([kind, [, fill]]) => {
      const ms = bar.parts[kind] ?? 0;
      x += ms * scale;
      const label =
        ms * scale > 18 ? [text(x - (ms * scale) / 2, y + 15, ms.toFixed(0), 'middle')] : [];
      return ms > 0 ? [box(x - ms * scale, y, ms * scale, 22, fill), ...label] : [];
    });
    const total = text(x + 6, y + 15, `${totalOf(bar).toFixed(0)} ms`);
    return [text(LEFT - 8, y + 15, bar.name, 'end'), ...boxes, total];
  });
  const below = TOP + bars.length * ROW + 8;
  const legend = kinds.flatMap(([, [name, fill]], index) => {
    const y = below + index * LEGEND_ROW;
    return [box(LEFT, y, 12, 12, fill), text(LEFT + 18, y + 11, name)];
  });
  const height = below + kinds.length * LEGEND_ROW + 8;
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${height}" width="${WIDTH}" font-family="sans-serif" font-size="13">`,
    box(0, 0, WIDTH, height, '#fff'),
    text(LEFT, 20, `Where a start's time goes: ${mode}`),
    ...rows,
    ...legend,
    '</svg>\n',
  ].join('\n');
}
