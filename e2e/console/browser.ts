import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { chromium, type Page } from 'playwright-core';
import { findProgram, TIMEOUT_SCALE, type Stack } from '@offshoot/testing';

const QUIET = [
  '--disable-background-networking',
  '--disable-component-update',
  '--disable-sync',
  '--disable-quic',
];

/** Chromium, on the link that `offshoot console` prints. `faults` gathers all that a page must never do. */
export async function openConsole(stack: Stack) {
  const executablePath = ['chromium', 'chromium-browser', 'google-chrome']
    .map(findProgram)
    .find(Boolean);
  if (!executablePath) throw new Error('Chromium is missing: run `npm run setup -- --tests`');
  const browser = await chromium.launch({ executablePath, args: QUIET });
  const link = (await stack.cli('console')).trim();
  const context = await browser.newContext({
    viewport: { width: 1280, height: 720 },
    locale: 'en-GB',
  });
  context.setDefaultTimeout(120_000 * TIMEOUT_SCALE);
  const faults: string[] = [];
  await context.route(
    (url) => url.origin !== new URL(link).origin,
    (route) => {
      faults.push(`it asked for ${route.request().url()}`);
      return route.abort();
    },
  );
  context.on('weberror', (error) => faults.push(String(error.error())));
  context.on(
    'console',
    (message) => /Content Security Policy/.test(message.text()) && faults.push(message.text()),
  );
  context.on('dialog', (dialog) => {
    if (dialog.type() !== 'confirm') faults.push(`it opened a dialog: ${dialog.message()}`);
    void dialog.accept();
  });
  const page = await context.newPage();
  await page.goto(link);
  return { page, context, link, faults, close: () => browser.close() };
}

/** With OFFSHOOT_TEST_SCREENSHOTS, saves the page in that folder. */
export async function shoot(page: Page, name: string): Promise<void> {
  const dir = process.env.OFFSHOOT_TEST_SCREENSHOTS;
  if (!dir) return;
  mkdirSync(dir, { recursive: true });
  await page.screenshot({ path: join(dir, `${name}.png`) });
}
