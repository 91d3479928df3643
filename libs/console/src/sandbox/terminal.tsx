import { useRef, useState } from 'preact/hooks';
import { useTask } from '../shell/hooks';
import { Problem } from '../widgets/notices';
import type { TabProps } from './page';

export function Terminal({ sandbox: { id } }: TabProps) {
  const [screen, enter] = [useRef<HTMLDivElement>(null), useRef<HTMLButtonElement>(null)];
  const [shells, setShells] = useState(0);
  const error = useTask(
    async (signal) => {
      const { runShell } = await import('./shell-session');
      if (screen.current) await runShell(id, screen.current, () => enter.current?.focus(), signal);
    },
    [id, shells],
  );
  return (
    <>
      <div class="bar">
        <span class="dim">F6 leaves the terminal. Its shell ends when you leave this view.</span>
        <div class="end">
          <Problem error={error} />
          <button ref={enter} onClick={() => screen.current?.querySelector('textarea')?.focus()}>
            Type in it
          </button>
          <button onClick={() => setShells(shells + 1)}>New shell</button>
        </div>
      </div>
      <div ref={screen} class="screen" />
    </>
  );
}
