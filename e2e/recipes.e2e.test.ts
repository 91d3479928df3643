import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { checkoutRoot, loadAssets, run } from '@offshoot/assets';
import { flattenLayers } from '@offshoot/block-client';
import { Assembler, CannotAssemble, isolation, loadRecipes } from '@offshoot/recipes';
import { startStack, type Stack } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';

const description = (fields: object) => JSON.stringify({ version: 1, extends: 'base', ...fields });

/** None installs a package, so none needs a network. */
const RECIPES = {
  'shared/recipe.json': description({ listed: false, env: { FROM: 'shared' } }),
  'shared/files/usr/local/bin/greet': '#!/bin/sh\necho hello\n',
  'shared/customize.sh': `rm -r /usr/bin/less /usr/share/git-core
    env >/seen; touch /tmp/scratch; runuser -u user -- touch /home/user/own`,
  'one/recipe.json': description({ extends: 'shared', aliases: ['uno'], memoryMib: 384 }),
  'one/customize.sh': 'test ! -e /usr/bin/less; greet >/greeting; chmod 4755 /greeting',
  'two/recipe.json': description({ extends: 'shared' }),
  'broken/recipe.json': description({}),
  'broken/customize.sh': 'echo no such luck; exit 3',
};

const canAssemble = (await isolation()) !== null;
if (!canAssemble) console.warn('recipes are not tested: that takes root or user namespaces');

describe.runIf(canAssemble)('built-in templates', () => {
  const dir = mkdtempSync(join(tmpdir(), 'offshoot-recipes-'));
  let stack: Stack;
  const get = (name: string) => stack.client.call('template.get', { name });
  const assets = loadAssets({ OFFSHOOT_CACHE: join(dir, 'cache') });
  const recipe = (name: string) =>
    loadRecipes(join(dir, 'recipes')).find((each) => each.name === name)!;
  const assembled = () =>
    readdirSync(join(dir, 'cache/templates'))
      .filter((name) => !name.endsWith('.lock'))
      .map((name) => name.replace(/-\w+$/, ''));

  beforeAll(async () => {
    for (const [path, text] of Object.entries(RECIPES)) {
      mkdirSync(dirname(join(dir, 'recipes', path)), { recursive: true });
      writeFileSync(join(dir, 'recipes', path), text);
    }
    const env = { OFFSHOOT_RECIPES: join(dir, 'recipes'), OFFSHOOT_CACHE: join(dir, 'cache') };
    stack = await startStack({ env });
  });
  afterAll(async () => {
    await stack?.stop();
    rmSync(dir, { recursive: true });
  });

  test('are listed before they are assembled, and a shared layer is not', async () => {
    const listed = await stack.cli('template', 'ls');
    expect(listed).toMatch(/^one +image +one +- +384 .* assembled on first use$/m);
    expect(listed).not.toContain('shared');
    await expect(stack.create({ template: 'shared' })).rejects.toMatchObject({ code: 'not_found' });
  });

  test('are assembled once for creates that come together, by any of their names', async () => {
    const ids = await Promise.all(['one', 'uno'].map((template) => stack.create({ template })));
    expect(assembled()).toEqual(['one', 'shared']);
    expect(await get('uno')).toMatchObject({ name: 'one', assembled: true });
    const script = `echo $USER $FROM $(cat /greeting) $(stat -c %U:%a /greeting own)
      ls -d /usr/bin/less /usr/share/git-core /tmp/* /tmp/.[a-z]* 2>/dev/null; grep -c OFFSHOOT /seen || :`;
    expect(await stack.sh(ids[1]!, script)).toBe('user shared hello root:4755 user:644\n0');
    expect(await stack.client.call('sandbox.get', { id: ids[0]! })).toMatchObject({
      memoryMib: 384,
    });
  });

  test('make a clean filesystem', async () => {
    const folders = [assets.baseImage, ...new Assembler(assets).cached(recipe('one'))!];
    const layers = folders.map((each) => join(each.dir, 'layer.lsmt'));
    const disk = join(dir, 'cache/disk.raw');
    await flattenLayers(assets.blockd, layers, disk);
    expect(`${await run('e2fsck', ['-fn', disk])}`).not.toContain('? no');
  });

  test("need base's files only if they are not assembled already", async () => {
    const shipped = new Assembler({ ...assets, baseImage: { ...assets.baseImage, dir } });
    const watcher = { step() {}, signal: new AbortController().signal };
    expect(await shipped.assemble(recipe('one'), watcher)).toHaveLength(2);
    await expect(shipped.assemble(recipe('two'), watcher)).rejects.toThrow(CannotAssemble);
  });

  test('are prepared ahead with progress, on the layers that are there', async () => {
    const words = [
      join(checkoutRoot(), 'bin/offshoot.js'),
      'template',
      'prepare',
      'two',
      '--no-boot',
    ];
    const { stdout, stderr } = await promisify(execFile)(process.execPath, words, {
      env: stack.env,
    });
    expect(stdout).toBe('two\n');
    expect(stderr).toContain('assembling two');
    expect(stderr).not.toContain('shared:');
    expect(assembled()).toEqual(['one', 'shared', 'two']);
  });

  test('say why a recipe failed, and leave nothing of it', async () => {
    await expect(stack.cli('create', 'broken')).rejects.toThrow(
      /assembling broken.*exited with 3.*no such luck/s,
    );
    expect(assembled()).toEqual(['one', 'shared', 'two']);
  });

  test("yield a name to a project's own image or snapshot", async () => {
    const { call } = stack.client;
    const image = await call('template.tag', { name: 'base', as: 'two' });
    const id = await stack.create({ template: 'one' });
    const snapshot = await call('sandbox.snapshot', { id, name: 'broken' });
    const { templates } = await call('template.list', {});
    const named = (wanted: string) => templates.filter(({ name }) => name === wanted);
    expect(named('two')).toMatchObject([{ id: image.id }]);
    expect(named('broken')).toMatchObject([{ id: snapshot.id }]);
    await call('template.delete', { name: 'two' });
    await expect(call('template.delete', { name: 'two' })).rejects.toThrow(/built in/);
  });

  test('stay assembled for the cluster when the cache is lost', async () => {
    rmSync(join(dir, 'cache'), { recursive: true });
    await stack.restart('image-cache');
    const job = await stack.client.call('template.prepare', { images: ['one'], waitMs: 600_000 });
    expect(job.state).toBe('succeeded');
    expect(readdirSync(dir)).toEqual(['recipes']);
  });
});
