const LABELS = 6;
/** A label is as wide as this many bars at their widest. */
const LABEL_BARS = 4;

interface Props {
  title: string;
  bars: { label: string; value: number }[];
  format: (value: number) => string;
}

export function BarChart({ title, bars, format }: Props) {
  const most = Math.max(0, ...bars.map(({ value }) => value));
  const every = Math.max(LABEL_BARS, Math.ceil(bars.length / LABELS));
  return (
    <figure class="card">
      <figcaption>
        <h2>{title}</h2>
        <span class="dim">highest: {format(most)}</span>
      </figcaption>
      <ol class="chart">
        {bars.map(({ label, value }, index) => (
          <li title={`${label}: ${format(value)}`} aria-label={`${label}: ${format(value)}`}>
            <i style={{ height: `${most > 0 ? (100 * value) / most : 0}%` }} />
            {index % every === 0 && <span aria-hidden>{label}</span>}
          </li>
        ))}
      </ol>
    </figure>
  );
}
