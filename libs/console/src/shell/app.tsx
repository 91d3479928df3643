import { useEffect, useMemo, useRef, useState } from 'preact/hooks';
import { Nodes } from '../pages/nodes';
import { Templates } from '../pages/templates';
import { Usage } from '../pages/usage';
import { SandboxPage } from '../sandbox/page';
import { Fleet, useFleet } from '../sandboxes/fleet';
import { SandboxList } from '../sandboxes/list';
import { useTask } from './hooks';
import { currentKey, onKeyChange, setKey } from './key';
import { hrefOf, useRoute } from './route';
import { SignIn } from './sign-in';

const PAGES = { sandboxes: 'Sandboxes', templates: 'Templates', nodes: 'Nodes', usage: 'Usage' };

export function App() {
  const [key, show] = useState(currentKey);
  useEffect(() => onKeyChange(() => show(currentKey())), []);
  return key === null ? <SignIn /> : <Console key={key} />;
}

function Console() {
  const fleet = useMemo(() => new Fleet(), []);
  useTask((signal) => fleet.follow(signal), []);
  const [page = 'sandboxes', id, ...rest] = useRoute();
  const main = useRef<HTMLElement>(null);
  // What had the focus may have gone with the last page.
  useEffect(() => {
    if (document.activeElement === document.body) main.current?.focus();
  }, [page, id]);

  function content() {
    if (page === 'templates') return <Templates jobId={id} />;
    if (page === 'nodes') return <Nodes />;
    if (page === 'usage') return <Usage />;
    if (id === undefined) return <SandboxList fleet={fleet} />;
    return <SandboxPage key={id} fleet={fleet} id={id} tab={rest[0]} />;
  }
  return (
    <>
      <header>
        <strong>Offshoot</strong>
        <nav aria-label="Pages">
          {Object.entries(PAGES).map(([name, title]) => (
            <a href={hrefOf(name)} aria-current={name === page && 'page'}>
              {title}
            </a>
          ))}
        </nav>
        <Connection fleet={fleet} />
        <button onClick={() => setKey(null)}>Sign out</button>
      </header>
      <main ref={main} tabIndex={-1}>
        {content()}
      </main>
    </>
  );
}

function Connection({ fleet }: { fleet: Fleet }) {
  useFleet(fleet);
  return (
    <span role="status" class={`state ${fleet.outage ? 'lost' : 'running'}`}>
      {fleet.outage ? `Not live: ${fleet.outage}` : 'Live'}
    </span>
  );
}
