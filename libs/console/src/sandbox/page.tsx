import type { Sandbox } from '@offshoot/contracts';
import { stateOf, useFleet, type Fleet } from '../sandboxes/fleet';
import { call } from '../shell/api';
import { useAction, useLoad } from '../shell/hooks';
import { hrefOf, leadFromHere } from '../shell/route';
import { shown } from '../shell/text';
import { Problem, State } from '../widgets/notices';
import { Desktop } from './desktop';
import { Files } from './files';
import { Overview } from './overview';
import { Terminal } from './terminal';
import { Trace } from './trace';
import { Tree } from './tree';

/** A new step or policy is no event. */
const POLL_MS = 2000;

export interface TabProps {
  sandbox: Sandbox;
  fleet: Fleet;
}

const TABS = {
  overview: { title: 'Overview', View: Overview, needsGuest: false },
  terminal: { title: 'Terminal', View: Terminal, needsGuest: true },
  files: { title: 'Files', View: Files, needsGuest: true },
  desktop: { title: 'Desktop', View: Desktop, needsGuest: true },
  tree: { title: 'History and forks', View: Tree, needsGuest: false },
  trace: { title: 'Start trace', View: Trace, needsGuest: false },
};

export function SandboxPage({
  fleet,
  id,
  tab = 'overview',
}: {
  fleet: Fleet;
  id: string;
  tab?: string;
}) {
  useFleet(fleet);
  const { error } = useLoad(
    async (signal) => fleet.enter(await call('sandbox.get', { id }, signal)),
    [id],
    POLL_MS,
  );
  const sandbox = fleet.find(id);
  if (!sandbox) return <Problem error={error} />;
  const { View, needsGuest } =
    Object.entries(TABS).find(([name]) => name === tab)?.[1] ?? TABS.overview;
  const hasGuest = sandbox.state === 'running' || sandbox.parked;
  return (
    <>
      <div class="bar">
        <h1>
          <code>{id}</code>
        </h1>
        <State name={stateOf(sandbox)} />
        <span class="dim clipped">{shown(sandbox.template)}</span>
        <Actions sandbox={sandbox} fleet={fleet} />
      </div>
      <nav class="tabs" aria-label="Views">
        {Object.entries(TABS).map(([name, { title }]) => (
          <a href={hrefOf('sandboxes', id, name)} aria-current={name === tab && 'page'}>
            {title}
          </a>
        ))}
      </nav>
      {needsGuest && !hasGuest ? (
        <p class="dim">This needs a running sandbox, and it is {sandbox.state}.</p>
      ) : (
        <View sandbox={sandbox} fleet={fleet} />
      )}
    </>
  );
}

function Actions({ sandbox: { id, state }, fleet }: TabProps) {
  const { run, isBusy, error } = useAction();
  const change = (name: 'sandbox.pause' | 'sandbox.resume') => async () =>
    fleet.enter(await call(name, { id }));
  async function fork() {
    const goTo = leadFromHere();
    const { sandboxes } = await call('sandbox.fork', { id });
    fleet.enter(...sandboxes);
    for (const child of sandboxes) goTo('sandboxes', child.id, 'tree');
  }
  async function remove() {
    if (!confirm(`Delete sandbox ${id}, with its history?`)) return;
    const goTo = leadFromHere();
    fleet.enter(await call('sandbox.delete', { id }));
    goTo('sandboxes');
  }
  if (state === 'deleted') return null;
  const isPaused = state === 'paused';
  return (
    <div class="end" aria-busy={isBusy}>
      <Problem error={error} />
      <button onClick={() => run(change(isPaused ? 'sandbox.resume' : 'sandbox.pause'))}>
        {isPaused ? 'Resume' : 'Pause'}
      </button>
      <button onClick={() => run(fork)}>Fork</button>
      <button class="danger" onClick={() => run(remove)}>
        Delete
      </button>
    </div>
  );
}
