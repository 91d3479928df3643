import type Rfb from '@novnc/novnc';
import { useRef, useState } from 'preact/hooks';
import { call } from '../shell/api';
import { useTask } from '../shell/hooks';
import { currentKey } from '../shell/key';
import { Problem } from '../widgets/notices';
import type { TabProps } from './page';

const NO_SUCH_PROGRAM = 127;

/** A browser sets no header on a WebSocket but its protocols, so the key travels as one. */
function protocols(): string[] {
  const bytes = [...new TextEncoder().encode(currentKey() ?? '')];
  return ['vnc', `key.${bytes.map((byte) => byte.toString(16).padStart(2, '0')).join('')}`];
}

export function Desktop({ sandbox: { id } }: TabProps) {
  const [screen, control] = [useRef<HTMLDivElement>(null), useRef<HTMLInputElement>(null)];
  const view = useRef<Rfb>(null);
  const [[tries, isShown], setState] = useState([0, false]);
  const error = useTask(
    async (signal) => {
      const [{ default: Rfb }, started] = await Promise.all([
        import('@novnc/novnc'),
        call('sandbox.exec', { id, argv: ['desktop-view'], skipStep: true }, signal),
      ]);
      if (started.exitCode === NO_SUCH_PROGRAM)
        throw new Error('It has no desktop: make a sandbox from the template "desktop".');
      if (started.exitCode !== 0) throw new Error(`The desktop did not start: ${started.stderr}`);
      if (!screen.current || signal.aborted) return;
      const url = new URL(
        `desktop?id=${encodeURIComponent(id)}`,
        location.href.replace(/^http/, 'ws'),
      );
      const rfb = new Rfb(screen.current, url.href, { wsProtocols: protocols() });
      view.current = Object.assign(rfb, {
        scaleViewport: true,
        background: 'none',
        viewOnly: !control.current?.checked,
      });
      signal.addEventListener('abort', () => rfb.disconnect());
      rfb.addEventListener('connect', () => setState([tries, true]));
      await new Promise((ended) => rfb.addEventListener('disconnect', ended));
      throw new Error('The connection to the desktop has ended.');
    },
    [id, tries],
  );

  const takeControl = (isTaken: boolean) => {
    if (view.current) view.current.viewOnly = !isTaken;
    if (isTaken) view.current?.focus();
  };
  const leaveOnF6 = (event: KeyboardEvent) => {
    if (event.key !== 'F6') return;
    event.preventDefault();
    event.stopPropagation();
    control.current?.focus();
  };
  return (
    <>
      <div class="bar">
        <label>
          <input
            ref={control}
            type="checkbox"
            onChange={({ currentTarget }) => takeControl(currentTarget.checked)}
          />{' '}
          Use its mouse and keyboard
        </label>
        <span role="status" class="dim">
          {error ? '' : isShown ? 'F6 leaves the desktop.' : 'Starting the desktop…'}
        </span>
        <Problem error={error} />
        {error && <button onClick={() => setState([tries + 1, false])}>Try again</button>}
      </div>
      <div ref={screen} class="screen desktop" onKeyDownCapture={leaveOnF6} />
    </>
  );
}
