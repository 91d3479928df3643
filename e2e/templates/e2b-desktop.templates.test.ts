// E2B's published desktop SDKs, unchanged. They start X, XFCE and the live view themselves.
import { join } from 'node:path';
import { Sandbox } from '@e2b/desktop';
import { afterAll, afterEach, beforeAll, expect, test, vi } from 'vitest';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { runPython } from '../python';
import { sizeOfPng } from './png';
import { sizeOfView } from './vnc';

let stack: Stack;

beforeAll(async () => {
  stack = await startStack();
  for (const [name, value] of Object.entries(stack.variables)) vi.stubEnv(name, value);
  await stack.cli('template', 'prepare', 'desktop');
});
afterEach(() => stack.deleteAll());
afterAll(() => stack?.stop());

test('@e2b/desktop types into a terminal, takes a screenshot, and streams', async () => {
  const screen = { width: 800, height: 600 };
  const desktop = await Sandbox.create({ resolution: [800, 600], timeoutMs: 3600_000 });
  expect(await desktop.getScreenSize()).toEqual(screen);

  await desktop.launch('xfce4-terminal');
  await waitFor(async () => {
    // This SDK does not wait for the window manager, and a window from before that has no focus.
    await desktop.leftClick(400, 300);
    // The shell sets the title along with its first prompt.
    return (await desktop.getWindowTitle(await desktop.getCurrentWindowId())).includes('user@');
  });
  expect(await desktop.getCursorPosition()).toEqual({ x: 400, y: 300 });
  await desktop.write('echo $((6*7)) >typed');
  await desktop.press('enter');
  await waitFor(async () => expect(await desktop.files.read('typed')).toBe('42\n'));
  expect(sizeOfPng(await desktop.screenshot())).toEqual(screen);

  // Our own command finds that desktop, and starts no second one.
  const { stdout } = await desktop.commands.run('desktop-start; pgrep -cx xfce4-session', {
    timeoutMs: 0,
  });
  expect(stdout).toBe('1\n');

  await desktop.stream.start();
  const url = desktop.stream.getUrl();
  expect(await sizeOfView(url)).toEqual(screen);
  await desktop.stream.stop();
  await waitFor(async () => (await desktop.commands.run('pgrep -cx x11vnc || :')).stdout === '0\n');
  await expect(sizeOfView(url)).rejects.toThrow('hung up');
  await desktop.stream.start();
  expect(await sizeOfView(url)).toEqual(screen);
});

test('e2b-desktop for Python moves the mouse, takes a screenshot, and streams', async () => {
  const seen = JSON.parse(await runPython(stack, join(import.meta.dirname, 'desktop.py')));
  expect(seen).toMatchObject({ size: [1024, 768], pointer: [300, 200] });
  expect(sizeOfPng(Buffer.from(seen.png, 'hex'))).toEqual({ width: 1024, height: 768 });
  expect(new URL(seen.url).searchParams.get('password')).toMatch(/^\w{16}$/);
  await expect(sizeOfView(seen.url)).rejects.toThrow('password');
});
