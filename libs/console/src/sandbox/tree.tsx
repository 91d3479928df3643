import type { Sandbox, Step } from '@offshoot/contracts';
import { useMemo, useRef, useState } from 'preact/hooks';
import { stateOf, useFleet } from '../sandboxes/fleet';
import { allPages, call } from '../shell/api';
import { useTask } from '../shell/hooks';
import { goTo } from '../shell/route';
import { duration, shown } from '../shell/text';
import { Problem, State } from '../widgets/notices';
import { ROW_PX, Rows } from '../widgets/rows';
import { ancestry, keyOf, layOut, passingLanes, type Line } from './lineage';
import type { TabProps } from './page';
import { commandOf, endingOf, StepDetail } from './step';

const LANE_PX = 16;
/** Deeper lanes are drawn on this one. */
const LAST_LANE = 12;
/** Of the other sandboxes, steps show once they are opened. */
const HISTORIES_SHOWN = 24;

/** The sandbox's ancestors, and then their descendants, nearest first. */
function nearest(line: Sandbox[], family: Line[]): Sandbox[] {
  const others = family.filter(({ step, sandbox }) => !step && !line.includes(sandbox));
  return [...line, ...others.map((it) => it.sandbox)]
    .filter(({ history, state }) => history && state !== 'deleted')
    .slice(0, HISTORIES_SHOWN);
}

export function Tree({ sandbox, fleet }: TabProps) {
  const version = useFleet(fleet);
  const [histories, setHistories] = useState(new Map<string, Step[]>());
  const [chosenKey, choose] = useState<string>();
  const line = ancestry(sandbox, (id) => fleet.find(id));
  const lines = useMemo(() => {
    // Opening a step forks it for a moment, which would move the rows under the user.
    const lasting = [...fleet.sandboxes.values()].filter(({ throwaway }) => !throwaway);
    return layOut(line.at(-1) ?? sandbox, [...new Set([...lasting, ...line])], histories);
  }, [version, histories]);
  const passing = useMemo(() => passingLanes(lines), [lines]);
  const wanted = nearest(line, lines);
  const loaded = useRef(new Map<string, number>());
  const error = useTask(
    async (signal) => {
      for (const { id, sequence } of wanted.filter(
        (it) => loaded.current.get(it.id) !== it.sequence,
      )) {
        const pages = await allPages((after) => call('history.list', { id, after }, signal));
        loaded.current.set(id, sequence);
        setHistories((before) =>
          new Map(before).set(
            id,
            pages.flatMap(({ steps }) => steps),
          ),
        );
      }
    },
    [
      wanted
        .map(({ id, sequence }) => `${id} ${sequence}`)
        .sort()
        .join(),
    ],
  );

  const chosen = lines.find(({ key }) => key === chosenKey);
  return (
    <>
      <Problem error={error} />
      {!sandbox.history && (
        <p class="dim">
          This sandbox keeps no history, so only its forks show. Create one with{' '}
          <code>--history</code>.
        </p>
      )}
      <div class="split">
        <Rows
          label="History and forks"
          class="tree"
          headings={['Step', 'Result']}
          rows={[...lines.entries()]}
          chosen={chosenKey ?? keyOf(sandbox.id)}
          keyOf={([, { key }]) => key}
          onOpen={([, it]) => (it.step ? choose(it.key) : goTo('sandboxes', it.sandbox.id, 'tree'))}
          cellsOf={([index, it]) => [
            <>
              <Graph
                line={it}
                from={lines[it.from ?? -1]}
                passing={passing[index] ?? []}
                goesOn={lines[index + 1]?.from === index}
              />
              {it.step ? (
                <StepLabel step={it.step} isHead={it.sandbox.step === it.step.number} />
              ) : (
                <code class={it.sandbox.id === sandbox.id ? 'own' : ''}>{it.sandbox.id}</code>
              )}
            </>,
            it.step ? (
              it.step.command &&
              `${endingOf(it.step.command)}, ${duration(it.step.command.durationMs)}`
            ) : (
              <State name={stateOf(it.sandbox)} />
            ),
          ]}
        />
        {chosen?.step && (
          <StepDetail key={chosen.key} sandbox={chosen.sandbox} step={chosen.step} fleet={fleet} />
        )}
      </div>
    </>
  );
}

const StepLabel = ({ step, isHead }: { step: Step; isHead: boolean }) => (
  <>
    <b>{step.number}</b> {isHead && <mark>here</mark>}{' '}
    {step.command ? (
      <code>{shown(commandOf(step.command).slice(0, 200))}</code>
    ) : (
      <span class="dim">{step.parent === null ? 'created' : 'recorded'}</span>
    )}
  </>
);

function Graph({
  line,
  from,
  passing,
  goesOn,
}: {
  line: Line;
  from?: Line;
  passing: number[];
  goesOn: boolean;
}) {
  const xOf = (lane: number) => (Math.min(lane, LAST_LANE) + 0.5) * LANE_PX;
  const [x, middle] = [xOf(line.lane), ROW_PX / 2];
  const path = [
    ...passing.map((lane) => `M${xOf(lane)} 0V${ROW_PX}`),
    from ? `M${xOf(from.lane)} 0Q${xOf(from.lane)} ${middle} ${x} ${middle}` : '',
    goesOn ? `M${x} ${middle}V${ROW_PX}` : '',
  ];
  const failed = line.step?.command && line.step.command.exitCode !== 0;
  return (
    <svg width={x + LANE_PX} height={ROW_PX} aria-hidden>
      <path d={path.join('')} />
      {line.step ? (
        <circle cx={x} cy={middle} r={4} class={failed ? 'failed' : ''} />
      ) : (
        <rect x={x - 5} y={middle - 5} width={10} height={10} rx={2} />
      )}
    </svg>
  );
}
