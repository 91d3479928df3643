import { FitAddon } from '@xterm/addon-fit';
import { Terminal } from '@xterm/xterm';
import { bytesOf, call } from '../shell/api';

const SHELL = 'command -v bash >/dev/null && exec bash -l; exec sh -l';
const WAIT_MS = 30_000;
const INPUT_BYTES = 32 * 1024;

/** Sends what is typed in order, however quickly it comes. */
function inputOf(
  command: { id: string; commandId: string },
  signal: AbortSignal,
  fail: (error: unknown) => void,
) {
  let waiting: number[] = [];
  let isSending = false;
  async function drain() {
    isSending = true;
    while (waiting.length > 0) {
      const data = btoa(String.fromCharCode(...waiting.slice(0, INPUT_BYTES)));
      const { acceptedBytes } = await call(
        'command.write',
        { ...command, data, encoding: 'base64' },
        signal,
      );
      waiting = waiting.slice(acceptedBytes);
    }
    isSending = false;
  }
  return (text: string) => {
    for (const byte of new TextEncoder().encode(text)) waiting.push(byte);
    if (!isSending) drain().catch(fail);
  };
}

/** Runs a login shell in `screen`, until it ends or `signal` aborts. */
export async function runShell(
  id: string,
  screen: HTMLElement,
  leave: () => void,
  signal: AbortSignal,
): Promise<void> {
  signal.throwIfAborted();
  // A guest may print links, and none of them opens.
  const terminal = new Terminal({
    fontSize: 13,
    scrollback: 5000,
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  const resizes = new ResizeObserver(() => fit.fit());
  signal.addEventListener('abort', () => (resizes.disconnect(), terminal.dispose()));
  terminal.loadAddon(fit);
  terminal.open(screen);
  fit.fit();
  // It takes Tab for itself, so Tab must not lead into it.
  terminal.textarea?.setAttribute('tabindex', '-1');
  terminal.attachCustomKeyEventHandler((event) => {
    if (event.key !== 'F6') return true;
    event.preventDefault();
    leave();
    return false;
  });

  const pty = { cols: terminal.cols, rows: terminal.rows };
  const env = { TERM: 'xterm-256color' };
  // Not aborted, or nobody would know which shell to end.
  const { commandId } = await call('command.start', {
    id,
    script: SHELL,
    pty,
    env,
    openStdin: true,
    tag: 'console',
  });
  const command = { id, commandId };
  // It may have ended already.
  const hangUp = () =>
    void call('command.signal', { ...command, signal: 'SIGHUP' }).catch(() => undefined);
  if (signal.aborted) return hangUp();
  signal.addEventListener('abort', hangUp);
  addEventListener('pagehide', hangUp, { signal });

  const failed = new Promise<never>((_, fail) => {
    terminal.onData(inputOf(command, signal, fail));
    terminal.onResize(
      (size) => void call('command.resize', { ...command, ...size }, signal).catch(fail),
    );
  });
  resizes.observe(screen);
  terminal.focus();
  async function show() {
    for (let stdoutOffset = 0; ;) {
      const { stdout, done } = await call(
        'command.read',
        { ...command, stdoutOffset, waitMs: WAIT_MS },
        signal,
      );
      await new Promise<void>((drawn) => terminal.write(bytesOf(stdout.data), drawn));
      if (done) return terminal.write('\r\n[The shell has ended.]');
      stdoutOffset = stdout.next;
    }
  }
  await Promise.race([show(), failed]);
}
