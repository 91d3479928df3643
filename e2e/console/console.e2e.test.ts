import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Page } from 'playwright-core';
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test } from 'vitest';
import { fakeSandbox, startStack, waitFor, type Stack } from '@offshoot/testing';
import { openConsole, shoot } from './browser';

const HOSTILE = `<img src=x onerror=alert(1)>"'&amp;\u202egnp.exe`;
const AS_SHOWN = HOSTILE.replace('\u202e', '\\u202e');

let stack: Stack;
let opened: Awaited<ReturnType<typeof openConsole>>;
let page: Page;
let id: string;
const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
const go = (path: string) => page.evaluate((hash) => void (location.hash = hash), `#/${path}`);
const row = (text: string | RegExp) => page.getByRole('row').filter({ hasText: text });
const region = (name: string) => page.getByRole('region', { name, exact: true });
const press = async (...keys: string[]) => {
  for (const key of keys) await page.keyboard.press(key);
};
/** Reaches it by Tab alone. */
async function tabTo(name: string): Promise<void> {
  const nameOfFocus = () =>
    page.evaluate(
      () =>
        document.activeElement!.getAttribute('aria-label') ?? document.activeElement!.textContent,
    );
  for (let tabs = 0; tabs < 40; tabs++, await press('Tab'))
    if ((await nameOfFocus()) === name) return;
  throw new Error(`Tab does not reach ${name}`);
}

beforeAll(async () => {
  stack = await startStack({
    booted: true,
    env: { OFFSHOOT_POOL_SIZE: '2', OFFSHOOT_SAMPLE_MS: '1000' },
  });
  await call('rate.set', { vcpuHourUsd: '3.6' });
  opened = await openConsole(stack);
  ({ page } = opened);
});
afterEach(async () => {
  expect(opened.faults.splice(0)).toEqual([]);
  expect(await page.locator('img, script:not([src="main.js"])').count()).toBe(0);
});
afterAll(async () => {
  await opened?.close();
  await stack?.stop();
});

test('shows nothing without a key, and signs out when its key is revoked', async () => {
  expect(page.url()).not.toContain('key=');
  const { origin } = new URL(opened.link);
  expect((await fetch(`${origin}/console/events`)).status).toBe(401);
  const other = await opened.context.newPage();
  onTestFinished(() => other.close());
  await other.goto(origin);
  const signIn = async (key: string) => {
    await other.getByLabel('API key').fill(key);
    await other.keyboard.press('Enter');
  };
  await signIn('wrong');
  await other.getByRole('alert').getByText('the API key is wrong').waitFor();
  await shoot(other, 'sign-in');

  await call('project.create', { name: 'lab' });
  const key = await call('key.create', { project: 'lab', scopes: ['read'] });
  await signIn(key.secret);
  await other.getByText('No sandboxes.').waitFor();
  id = await stack.create({ history: true, labels: { note: HOSTILE }, timeoutMs: null });
  await row(id).waitFor();
  expect(await other.getByText(id).count()).toBe(0);
  await other.getByRole('link', { name: 'Nodes' }).click();
  await other.getByRole('alert').getByText('needs the scope "operator"').waitFor();
  await call('key.revoke', { id: key.id });
  await other.getByLabel('API key').waitFor();
});

test('follows each state and cost as it changes, also after the gateway restarts', async () => {
  await row(id).getByText(`note=${AS_SHOWN}`).waitFor();
  await row(id)
    .getByText(/^\$0\.\d*[1-9]/)
    .waitFor();
  const brief = await stack.create();
  await call('sandbox.pause', { id: brief });
  await row(brief).getByText('paused').waitFor();
  await shoot(page, 'sandboxes');
  await stack.restart('gateway');
  await waitFor(() => call('sandbox.delete', { id: brief }));
  await row(brief).waitFor({ state: 'detached' });
  await page.getByRole('status').getByText('Live', { exact: true }).waitFor();
});

test('opens a sandbox and works in its terminal, by keyboard alone', async () => {
  await press('/');
  await page.keyboard.type(id.slice(0, 6));
  await tabTo('New sandbox');
  await press('Tab', 'Enter');
  await region('Facts').getByText('Running time').waitFor();
  await page.getByText('Host memory').waitFor();
  await shoot(page, 'overview');
  await tabTo('Terminal');
  await press('Enter');
  const screen = page.locator('.xterm-rows');
  await screen.getByText(`user@${id}`).waitFor();
  await page.keyboard.type(
    `echo "é$((6 * 7))" '<img src=x onerror=alert(1)>'; printf '\\e]0;x\\a\\e]8;;javascript:alert(1)\\alink\\e]8;;\\a\\n'; tput cols\n`,
  );
  await screen.getByText('é42 <img src=x').waitFor();
  await screen.getByText(/^1\d\d\s*$/).waitFor();
  await shoot(page, 'terminal');
  await press('F6');
  await tabTo('Files');
  await press('Enter');
  await waitFor(async () =>
    expect((await call('command.list', { id })).commands.filter(({ exit }) => !exit)).toEqual([]),
  );
});

test('browses, previews, downloads and uploads files with hostile names and content', async () => {
  await call('file.write', {
    id,
    path: `~/work/${HOSTILE}.html`,
    data: `<script>alert(1)</script>\u001b[31m`,
  });
  await go(`sandboxes/${id}`);
  await go(`sandboxes/${id}/files`);
  await row('work/').click();
  await row(AS_SHOWN).click();
  expect(await region('Content').textContent()).toBe('<script>alert(1)</script>\\u001b[31m');
  await shoot(page, 'files');
  const [download] = await Promise.all([
    page.waitForEvent('download'),
    page.getByText('Download').click(),
  ]);
  expect(readFileSync(await download.path(), 'utf8')).toContain('<script>');
  const buffer = Buffer.from([0, 1, 2]);
  await page
    .getByLabel('Upload here')
    .setInputFiles({ name: 'a&b=#.bin', mimeType: 'text/html', buffer });
  await row('a&b=#.bin').click();
  await page.getByText('A binary file of 3 B.').waitFor();
});

test("shows a step's command and diff, branches from it and rewinds to it", async () => {
  await go(`sandboxes/${id}/tree`);
  await stack.sh(id, `echo 'print("hello")' >main.py`);
  await stack.sh(id, `echo "print('<b>goodbye</b>')" >main.py; echo '<h1>done</h1>'`);
  await stack.exec(id, 'test -f missing');
  await row('exit 1').waitFor();
  const shifts = await page.getByRole('grid').evaluateHandle((grid) => {
    const counts: (string | null)[] = [];
    new MutationObserver(() => counts.push(grid.ariaRowCount)).observe(grid, {
      attributeFilter: ['aria-rowcount'],
    });
    return counts;
  });
  await row(/^2 /).click();
  expect(await region('Standard output').textContent()).toBe('<h1>done</h1>\n');
  await region('Patch').getByText(`+print('<b>goodbye</b>')`).waitFor();
  await region('Changes').getByText('/home/user/main.py', { exact: true }).waitFor();
  expect(await shifts.jsonValue(), "a diff's own forks move no row").toEqual([]);

  await page.getByRole('grid').focus();
  await press('ArrowUp', 'Enter');
  await page.getByRole('heading', { name: 'Step 1', exact: true }).waitFor();
  await tabTo('Branch from here');
  await press('Enter');
  await page.waitForURL((url) => !url.hash.includes(id));
  const child = /sandboxes\/(\w+)/.exec(page.url())![1]!;
  expect(await call('sandbox.get', { id: child })).toMatchObject({ parentId: id, parentStep: 1 });
  expect(await stack.sh(child, 'cat main.py')).toBe('print("hello")');
  await row('cat main.py').waitFor();

  await row('goodbye').click();
  await page.getByText('Rewind').click();
  await row('goodbye').getByText('here').waitFor();
  await region('Patch').waitFor();
  await shoot(page, 'tree');
  await page.getByText('Delete').click();
  await page.waitForURL(/#\/sandboxes$/);
  await expect(call('sandbox.get', { id: child })).rejects.toThrow();
});

test("draws the trace of a sandbox's latest start, and says what a desktop needs", async () => {
  await go(`sandboxes/${id}/trace`);
  await page.getByRole('button', { name: 'Pause' }).click();
  await page.getByRole('button', { name: 'Resume' }).click();
  await row('gateway.sandbox.resume').waitFor();
  expect((await row('guest hello').locator('.span').boundingBox())!.width).toBeGreaterThan(2);
  await shoot(page, 'trace');
  await go(`sandboxes/${id}/desktop`);
  await page.getByRole('alert').getByText('It has no desktop').waitFor();
});

test('shows nodes, usage, and a template with its build log', async () => {
  await go('nodes');
  await waitFor(async () =>
    expect(await row('node-1').innerText()).toMatch(/512 MiB\s+[1-9]\d* MiB\s+\d+%\s+\d+%/),
  );
  await shoot(page, 'nodes');
  await go('usage');
  await row('base').waitFor();
  expect(await page.getByRole('listitem', { name: /: \$0\.\d*[1-9]/ }).count()).toBeGreaterThan(0);
  await shoot(page, 'usage');

  const dir = mkdtempSync(join(tmpdir(), 'offshoot-build-'));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  writeFileSync(
    join(dir, 'Dockerfile'),
    `FROM base\nRUN printf '\\033[31m<i>%s</i>\\033[0m\\n' red; exit 3\n`,
  );
  await go('templates');
  await stack.cli('template', 'build', dir, '--name', 'web', '--detach');
  await row(/^build/).click();
  await region('Log')
    .getByText(/^<i>red<\/i>$/m)
    .waitFor();
  await row(/^build/)
    .getByText('failed')
    .waitFor();
  await shoot(page, 'templates');
});

test('draws only a screenful of 10,000 fake sandboxes, and finds any of them', async () => {
  const all = Array.from({ length: 10_000 }, (_, n) =>
    fakeSandbox({
      id: `fake${n}`,
      state: n % 4 ? 'running' : 'paused',
      createdAt: new Date(2e12 - n * 1000).toISOString(),
    }),
  );
  await page.route('**/v1/sandbox/list', (route) => {
    const from = Number(route.request().postDataJSON().after ?? 0);
    const next = from + 100 < all.length ? `${from + 100}` : null;
    return route.fulfill({
      json: { ok: true, result: { sandboxes: all.slice(from, from + 100), next } },
    });
  });
  await go('sandboxes');
  await page.reload();
  await page.getByText('10,000 of 10,000', { exact: true }).waitFor();
  await page.getByRole('grid').focus();
  await press('End');
  await row('fake9999').waitFor();
  expect(await page.getByRole('row').count()).toBeLessThan(60);
  await page.getByLabel('State').selectOption('paused');
  await page.getByLabel('Filter').fill('FAKE777');
  await page.getByText('2 of 10,000').waitFor();
  await row('fake7776').waitFor();
});
