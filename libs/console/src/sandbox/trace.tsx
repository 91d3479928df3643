import type { Span } from '@offshoot/contracts';
import { call } from '../shell/api';
import { useLoad } from '../shell/hooks';
import { duration, shown } from '../shell/text';
import { Awaited } from '../widgets/notices';
import { Rows } from '../widgets/rows';
import type { TabProps } from './page';

/** Each span after its parent, and before that one's later children. */
function nested(spans: Span[]): { span: Span; depth: number }[] {
  const ids = new Set(spans.map(({ spanId }) => spanId));
  const children = new Map<string | null, Span[]>();
  for (const span of spans) {
    const parent = ids.has(span.parentSpanId ?? '') ? span.parentSpanId : null;
    children.set(parent, [...(children.get(parent) ?? []), span]);
  }
  const under = (parent: string | null, depth: number): ReturnType<typeof nested> =>
    (children.get(parent) ?? []).flatMap((span) => [
      { span, depth },
      ...under(span.spanId, depth + 1),
    ]);
  return under(null, 0);
}

const notesOf = ({ attributes, error }: Span) =>
  error?.message ??
  Object.entries(attributes)
    .map(([name, value]) => `${name.replace('offshoot.', '')}=${value}`)
    .join(' ');

export function Trace({ sandbox: { startTraceId: traceId } }: TabProps) {
  const loaded = useLoad(
    async (signal) => (traceId ? call('trace.get', { traceId }, signal) : undefined),
    [traceId],
  );
  if (!traceId) return <p class="dim">Its last start left no trace.</p>;
  return (
    <Awaited loaded={loaded}>
      {({ spans, cut, incomplete }) => {
        const beginMs = Math.min(...spans.map(({ startMs }) => startMs));
        const wholeMs = Math.max(...spans.map((it) => it.startMs + it.durationMs)) - beginMs;
        const share = (ms: number) => `${(100 * ms) / wholeMs}%`;
        return (
          <>
            <p class="dim">
              Its latest start: trace <code>{traceId}</code>
              {(incomplete || cut > 0) && ', of which some spans are missing'}
            </p>
            <Rows
              label="Spans"
              class="spans"
              headings={['Step', 'Service', 'Time', `0 to ${duration(wholeMs)}`, 'Notes']}
              rows={nested(spans)}
              keyOf={({ span }) => span.spanId}
              onOpen={() => undefined}
              cellsOf={({ span, depth }) => [
                <span style={{ paddingLeft: `${depth}em` }}>{span.name}</span>,
                span.service,
                duration(span.durationMs),
                <i
                  class={`span ${span.error ? 'failed' : span.service}`}
                  style={{
                    marginLeft: share(span.startMs - beginMs),
                    width: share(span.durationMs),
                  }}
                />,
                <span class="dim" title={shown(notesOf(span))}>
                  {shown(notesOf(span))}
                </span>,
              ]}
            />
          </>
        );
      }}
    </Awaited>
  );
}
