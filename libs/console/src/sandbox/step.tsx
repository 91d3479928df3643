import type { Step, StepCommand } from '@offshoot/contracts';
import { call } from '../shell/api';
import { useAction, useLoad } from '../shell/hooks';
import { leadFromHere } from '../shell/route';
import { duration, moment, shown } from '../shell/text';
import { Awaited, Output, Problem } from '../widgets/notices';
import type { TabProps } from './page';

const LINES_SHOWN = 2000;
const FILES_SHOWN = 200;

const quoted = (word: string) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
export const commandOf = ({ script, argv }: StepCommand) =>
  script ?? argv?.map(quoted).join(' ') ?? '';
export const endingOf = ({ outcome, exitCode, signal }: StepCommand) =>
  outcome === 'exited'
    ? `exit ${exitCode}`
    : outcome === 'signalled'
      ? signal
      : outcome.replaceAll('_', ' ');

export function StepDetail({ sandbox: { id }, step, fleet }: TabProps & { step: Step }) {
  const { number, command, parent, durability } = step;
  const { run, isBusy, error } = useAction();
  async function branch() {
    const goTo = leadFromHere();
    const { sandboxes } = await call('sandbox.fork', { id, step: number });
    fleet.enter(...sandboxes);
    for (const child of sandboxes) goTo('sandboxes', child.id, 'tree');
  }
  async function rewind() {
    if (
      !confirm(`Take ${id} back to step ${number}? What it has done since its last step is lost.`)
    )
      return;
    fleet.enter(await call('sandbox.rewind', { id, step: number }));
  }
  return (
    <aside aria-label="Step">
      <div class="bar">
        <h2>Step {number}</h2>
        <span class="dim">{moment(step.at)}</span>
        {durability && (
          <div class="end" aria-busy={isBusy}>
            <button class="primary" onClick={() => run(branch)}>
              Branch from here
            </button>
            <button onClick={() => run(rewind)}>Rewind</button>
          </div>
        )}
      </div>
      <Problem error={error} />
      {command && (
        <>
          <Output label="Command" text={commandOf(command)} />
          <p class="dim">
            {endingOf(command)}, after {duration(command.durationMs)}
            {command.truncated && '; the output is cut'}
          </p>
          {command.stdout && <Output label="Standard output" text={command.stdout} />}
          {command.stderr && <Output label="Standard error" text={command.stderr} />}
        </>
      )}
      {!durability && <p class="dim">Its state is not kept: {shown(step.cause ?? '')}</p>}
      {durability && parent !== null && <Diff id={id} from={parent} to={number} />}
    </aside>
  );
}

const classOf = (line: string) =>
  /^(diff|index|---|\+\+\+|@@|new|deleted|old) /.test(line)
    ? 'dim'
    : { '+': 'added', '-': 'removed' }[line.charAt(0)];

function Diff(steps: { id: string; from: number; to: number }) {
  const files = useLoad((signal) => call('history.diff', steps, signal), []);
  const hasChanges = Boolean(files.value?.changes.length);
  const patch = useLoad(
    async (signal) => (hasChanges ? call('history.patch', steps, signal) : undefined),
    [hasChanges],
  );
  return (
    <section aria-label="Changes">
      <h2>Changes since step {steps.from}</h2>
      <Awaited loaded={files} waiting="Comparing…">
        {({ changes, next }) => (
          <ul class="changes">
            {changes.slice(0, FILES_SHOWN).map(({ path, change }) => (
              <li>
                <span class={change}>{change}</span> <code>{shown(path)}</code>
              </li>
            ))}
            {changes.length === 0 && <li class="dim">No file changed.</li>}
            {(next !== null || changes.length > FILES_SHOWN) && (
              <li class="dim">
                <code>offshoot diff</code> lists the rest.
              </li>
            )}
          </ul>
        )}
      </Awaited>
      {hasChanges && (
        <Awaited loaded={patch} waiting="Making the patch…">
          {({ text, next }) => {
            const lines = shown(text).split('\n');
            return (
              <pre role="region" aria-label="Patch" tabIndex={0}>
                {lines.slice(0, LINES_SHOWN).map((line) => (
                  <div class={classOf(line)}>{line}</div>
                ))}
                {(next !== null || lines.length > LINES_SHOWN) && (
                  <div class="dim">The patch goes on.</div>
                )}
              </pre>
            );
          }}
        </Awaited>
      )}
    </section>
  );
}
