import { spawnSync } from 'node:child_process';

const DEFAULT_SIZE = { cols: 80, rows: 24 };

const screen = () => [process.stdout, process.stderr].find((stream) => stream.isTTY);

export function terminalSize(): { cols: number; rows: number } {
  const { columns, rows } = screen() ?? {};
  return columns && rows ? { cols: columns, rows } : DEFAULT_SIZE;
}

/** Calls back on each change of size, until the returned function is called. */
export function onResize(resized: () => void): () => void {
  screen()?.on('resize', resized);
  return () => screen()?.off('resize', resized);
}

/** In raw mode the guest's terminal does the echoing and editing, and sees Ctrl-C as a key. */
export function setRaw(raw: boolean): void {
  if (!process.stdin.isTTY || process.stdin.isRaw === raw) return;
  process.stdin.setRawMode(raw);
  // Node leaves LF turning into CRLF, which misplaces the cursor of full-screen programs.
  if (raw) spawnSync('stty', ['-opost'], { stdio: [0, 'ignore', 'ignore'] });
}
