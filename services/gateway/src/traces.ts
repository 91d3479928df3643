import type { Bus } from '@offshoot/bus';
import {
  fitSpans,
  OffshootError,
  span as publicSpan,
  traceCalls,
  type KeptSpan,
  type Trace,
} from '@offshoot/contracts';

/** Always waited out, for spans that nothing points to: other gateways', and those of events. */
const FIRST_WAIT_MS = 100;
/** For a process that is known to have taken part. */
const SECOND_WAIT_MS = 2000;

interface Answer {
  spans: KeptSpan[];
  cut: number;
}

/**
 * A project's requests and all that descends from them. Callers choose trace ids, so two projects
 * may share one, and a span whose ancestors are gone belongs to nobody that we can name.
 */
function assemble(project: string, answers: Answer[]) {
  const all = new Map(answers.flatMap(({ spans }) => spans).map((span) => [span.spanId, span]));
  const children = new Map<string | null, KeptSpan[]>();
  const own: KeptSpan[] = [];
  let orphaned = false;
  for (const span of all.values()) {
    if (span.project === project) own.push(span);
    if (span.project !== null) continue;
    orphaned ||= !all.has(span.parentSpanId ?? '');
    const siblings = children.get(span.parentSpanId);
    if (siblings) siblings.push(span);
    else children.set(span.parentSpanId, [span]);
  }
  let whole = own.length > 0 && !orphaned;
  // The list grows as it is walked.
  for (const span of own) {
    const below = children.get(span.spanId) ?? [];
    whole &&= below.filter(({ serves }) => serves).length >= span.callsAnswered;
    own.push(...below);
  }
  return { own, whole };
}

/** Gathers a trace from the memory of every process. */
export class Traces {
  constructor(
    private readonly bus: Pick<Bus, 'broadcast'>,
    private readonly timeoutScale: number,
  ) {}

  async get(project: string, traceId: string): Promise<Trace> {
    const ask = (waitMs: number, isEnough?: (answers: Answer[]) => boolean) =>
      this.bus.broadcast(
        traceCalls.spans,
        { traceId },
        { waitMs: waitMs * this.timeoutScale, isEnough },
      );
    const cutIn = (answers: Answer[]) => answers.reduce((sum, { cut }) => sum + cut, 0);

    const first = await ask(FIRST_WAIT_MS);
    const isWhole = (more: Answer[]) => assemble(project, [...first, ...more]).whole;
    const second =
      isWhole([]) || cutIn(first) > 0
        ? []
        : await ask(SECOND_WAIT_MS, (more) => more.at(-1)?.spans.length !== 0 && isWhole(more));
    const { own, whole } = assemble(project, [...first, ...second]);
    if (own.length === 0) {
      const message = `there is no trace ${traceId}; services keep only their latest spans`;
      throw new OffshootError('not_found', message);
    }
    const { spans, cut } = fitSpans(own.map((span) => publicSpan.parse(span)));
    const cutBefore = cutIn(first) + cutIn(second);
    return { traceId, spans, cut: cutBefore + cut, incomplete: !whole && cutBefore === 0 };
  }
}
