// One desktop serves these tests in turn, since starting it and its browser takes long under emulation.
import { once } from 'node:events';
import { get } from 'node:http';
import { json } from 'node:stream/consumers';
import { chromium, type Page } from 'playwright-core';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { Offshoot, type SandboxHandle } from '@offshoot/sdk';
import { startStack, waitFor, type Stack } from '@offshoot/testing';
import { PATIENCE_MS, startMcp } from '../clients/programs';
import { openConsole, shoot } from '../console/browser';
import { sizeOfPng } from './png';
import { sizeOfView } from './vnc';

const SCREEN = { width: 1024, height: 768 };
const MIDDLE = { x: 500, y: 400 };
const PAGE = `<!doctype html><meta charset="utf-8"><title>Notes</title>
  <textarea style="width: 95vw; height: 300vh; font-size: 40px"></textarea>
  <script>seen = []; for (const type of ['mousedown', 'mouseup'])
    addEventListener(type, (event) => seen.push([type, event.screenX, event.screenY]))</script>`;

let stack: Stack;
let sandbox: SandboxHandle;
const sh = (script: string) => stack.sh(sandbox.id, script, { timeoutMs: PATIENCE_MS });

async function portOf(id: string, port: number) {
  const { proxyUrl, token } = await stack.client.call('port.url', { id, port });
  const named = { 'Offshoot-Sandbox-Id': id, 'Offshoot-Sandbox-Port': `${port}` };
  return { proxyUrl, named, headers: { ...named, 'Offshoot-Token': token } };
}

/** Attaches Playwright through the port proxy, for as long as `use` takes. */
async function withPage(id: string, use: (page: Page) => Promise<void>): Promise<void> {
  const { proxyUrl, headers } = await portOf(id, 9222);
  const browser = await chromium.connectOverCDP(proxyUrl, { headers, timeout: PATIENCE_MS });
  try {
    const context = browser.contexts()[0]!;
    context.setDefaultTimeout(PATIENCE_MS);
    await use(await waitFor(() => context.pages().find((p) => p.url().endsWith('.html')) ?? false));
  } finally {
    await browser.close();
  }
}
const textOf = (page: Page) => page.evaluate('document.querySelector("textarea").value');
const expectText = (page: Page, text: string) =>
  waitFor(async () => expect(await textOf(page)).toBe(text));

beforeAll(async () => {
  stack = await startStack();
  sandbox = await Offshoot.from(stack.client).sandbox.create({ template: 'desktop' });
});
afterAll(() => stack?.stop());

test('X is not running until a screenshot needs it, and then starts only once', async () => {
  expect(await sh('pgrep -cx Xvfb || :')).toBe('0');
  const [png] = await Promise.all([sandbox.desktop.screenshot(), sandbox.desktop.start()]);
  expect(sizeOfPng(png)).toEqual(SCREEN);
  await sh('desktop-start 1024x768');
  const count = 'for name in Xvfb xfce4-session xfwm4 xfdesktop; do pgrep -cx $name; done';
  expect(await sh(count)).toBe('1\n1\n1\n1');
});

test.each([
  ['desktop-start huge', 'usage: desktop-start [WIDTHxHEIGHT]'],
  ['desktop-start 800x600', 'already running at 1024x768'],
  ['desktop-browser --headless', 'usage: desktop-browser [URL]'],
  ['desktop-view 80', 'no arguments'],
])('%s is refused', (script, why) => expect(sh(script)).rejects.toThrow(why));

test("Playwright sees what the SDK's mouse and keyboard do", async () => {
  await sandbox.writeFile('notes.html', PAGE);
  await sh('desktop-browser file:///home/user/notes.html');
  await withPage(sandbox.id, async (page) => {
    const { desktop } = sandbox;
    // A page takes no input until it has drawn.
    await page.screenshot();
    await desktop.click({ at: MIDDLE });
    await desktop.type('Hello, wörld!');
    await desktop.press('Backspace');
    await expectText(page, 'Hello, wörld');
    await desktop.drag({ from: { x: 300, y: 500 }, to: { x: 700, y: 600 } });
    await desktop.scroll({ direction: 'down' });
    await page.waitForFunction('scrollY > 0');
    expect((await page.evaluate<unknown[][]>('seen')).map(String)).toEqual([
      ...['mousedown,500,400', 'mouseup,500,400', 'mousedown,300,500', 'mouseup,700,600'],
    ]);
  });
});

test("the MCP server's tools work on the page", async () => {
  await using mcp = await startMcp(stack.env);
  const sandboxId = sandbox.id;
  await mcp.ask('click', { sandboxId, at: MIDDLE });
  await mcp.ask('press_keys', { sandboxId, keys: 'ctrl+a' });
  await mcp.ask('type_text', { sandboxId, text: 'unsaved' });
  await withPage(sandboxId, (page) => expectText(page, 'unsaved'));
  const { images } = await mcp.call('screenshot', { sandboxId });
  expect(sizeOfPng(Buffer.from(images[0]!.data, 'base64'))).toEqual(SCREEN);
});

test("DevTools answers under a cluster's host name, and not to a web page", async () => {
  const { proxyUrl, headers } = await portOf(sandbox.id, 9222);
  const ask = async (more: object) =>
    (
      await once(get(`${proxyUrl}/json/version`, { headers: { ...headers, ...more } }), 'response')
    )[0];
  expect(await json(await ask({ Host: 'guests.test' }))).toMatchObject({
    webSocketDebuggerUrl: expect.stringMatching(/^ws:\/\/guests\.test\/devtools\/browser\//),
  });
  expect((await ask({ 'User-Agent': 'Mozilla/5.0' })).resume().statusCode).toBe(403);
});

test('the open page survives a pause and a fork, and the two then differ', async () => {
  await sandbox.pause();
  await sandbox.resume();
  await using forks = await sandbox.fork();
  await withPage(forks[0]!.id, async (page) => {
    await forks[0]!.desktop.type(' fork');
    await expectText(page, 'unsaved fork');
  });
  await withPage(sandbox.id, (page) => expectText(page, 'unsaved'));
});

test('the live view serves the screen to whoever has the token', async () => {
  await sh('desktop-view && desktop-view');
  const { proxyUrl, named, headers } = await portOf(sandbox.id, 6080);
  expect((await fetch(`${proxyUrl}/vnc.html`, { headers: named })).status).toBe(401);
  expect(await (await fetch(`${proxyUrl}/vnc.html`, { headers })).text()).toContain('noVNC');
  expect(await sizeOfView(proxyUrl, headers)).toEqual(SCREEN);
});

test('the console shows the screen, and types on it once asked to', async () => {
  const { page, faults, close } = await openConsole(stack);
  try {
    await page.evaluate(`location.hash = '/sandboxes/${sandbox.id}/desktop'`);
    await page.getByText('F6 leaves the desktop.').waitFor();
    expect(await page.locator('canvas').getAttribute('width')).toBe(`${SCREEN.width}`);
    await page.getByRole('checkbox').check();
    await page.keyboard.type('!');
    await withPage(sandbox.id, (inGuest) => expectText(inGuest, 'unsaved!'));
    await shoot(page, 'desktop');
    expect(faults).toEqual([]);
  } finally {
    await close();
  }
});
