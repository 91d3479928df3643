import { pathToFileURL } from 'node:url';
import { beforeEach, expect, onTestFinished, test } from 'vitest';
import { imageCacheCalls } from '@offshoot/contracts';
import { openObjectStore } from '@offshoot/object-store';
import { fakeImage, fakeManifest, scratchDir } from '@offshoot/testing';
import { Catalogue } from './catalogue';
import { Images } from './images';
import { Templates } from './templates';

const MIB = 2 ** 20;
const manifestDigest = `sha256:${'1'.repeat(64)}`;
let imports: any[];
let templates: Templates;
let reopen: () => Promise<Templates>;

const fakeImageCache: any = {
  async call(call: unknown, request: any) {
    if (call === imageCacheCalls.builtIn) return [{ name: 'base', image: fakeImage() }];
    imports.push(request);
    return fakeImage({ diskBytes: Math.min(request.diskMib ?? 8192, 8192) * MIB, manifestDigest });
  },
};
const content = (mark: string, project = 'default') => ({
  ...{ project, source: 'test', sizes: {} },
  image: fakeImage({ defaults: { env: { mark } } }),
});
const names = async (from = templates, project = 'default') =>
  (await from.list(project, { limit: 1000 })).templates.map(({ name }) => name);
const remove = (name: string, operationId = name) =>
  templates.delete({ project: 'default', operationId }, name);
const named = (name: string) =>
  fakeManifest({ origin: { kind: 'named', project: 'default', sandboxId: 's', epoch: 1, name } });

beforeEach(async () => {
  imports = [];
  const store = openObjectStore(pathToFileURL(scratchDir(onTestFinished)).href);
  reopen = async () =>
    new Templates(
      await Catalogue.open(store, console),
      await Images.open(store, console),
      fakeImageCache,
    );
  templates = await reopen();
});

test('tags move, and an id stands for all its names', async () => {
  const first = await templates.register(['web:latest', 'web:v1'], content('one'));
  const second = await templates.register(['web'], content('two'));
  await templates.tag('default', 'web:v1', 'other');
  templates = await reopen();
  expect(await names()).toEqual(['base', 'other', 'web', 'web:v1']);
  expect((await templates.get('default', 'web:latest')).id).toBe(second.id);
  expect((await templates.get('default', 'other')).id).toBe(first.id);

  await remove(first.id);
  expect(await names(await reopen())).toEqual(['base', 'web']);
  expect(await remove(first.id)).toMatchObject({ id: first.id });
  await expect(remove(first.id, 'another')).rejects.toMatchObject({ code: 'not_found' });
  await expect(remove('base')).rejects.toMatchObject({ code: 'permission_denied' });
});

test('a project sees no other project’s images', async () => {
  const { id } = await templates.register(['web'], content('one', 'theirs'));
  expect(await names()).toEqual(['base']);
  expect(await templates.find('default', id)).toBeUndefined();
  expect(await names(templates, 'theirs')).toEqual(['base', 'web']);
});

test('a snapshot and an image never share a name', async () => {
  const outcomes = await Promise.allSettled([
    templates.commitSnapshot(named('raced')),
    templates.register(['raced'], content('one')),
  ]);
  expect(outcomes.map(({ status }) => status)).toEqual(['fulfilled', 'rejected']);
  await templates.register(['web'], content('one'));
  for (const attempt of [
    () => templates.commitSnapshot({ ...named('web'), id: 'second' }),
    () => templates.register(['free', 'base:latest'], content('one')),
  ]) {
    await expect(attempt()).rejects.toMatchObject({ code: 'already_exists' });
  }
  expect(await names()).toEqual(['base', 'raced', 'web']);
});

test('a reference is imported once, however it is spelt, and again only for a smaller disk', async () => {
  for (const text of ['python:3.12', 'library/python:3.12', 'docker.io/python:3.12']) {
    await templates.resolve('default', text);
  }
  for (const diskMib of [16_384, 1024, 2048, undefined]) {
    await templates.resolve('default', 'python:3.12', diskMib);
  }
  const reference = 'docker.io/library/python:3.12';
  expect(imports).toMatchObject([
    { reference },
    { reference: `${reference}@${manifestDigest}`, diskMib: 1024 },
  ]);
  expect(await names()).toEqual(['base', reference]);
});

test('a mistyped name or tag pulls nothing', async () => {
  await templates.register(['web:v1'], content('one'));
  for (const text of ['ubuntu', 'web', 'web:v2', 'base:v2', '../x', 'a b/c']) {
    await expect(templates.resolve('default', text)).rejects.toMatchObject({ code: 'not_found' });
  }
  await expect(templates.resolve('default', 'web:v2')).rejects.toThrow(/only web:v1/);
  expect(imports).toEqual([]);
});

test('a page of the list fits a message, and the pages miss nothing', async () => {
  const { config } = fakeImage();
  const image = fakeImage({ config: { ...config, labels: { long: 'x'.repeat(200_000) } } });
  await templates.register(['a', 'b', 'c', 'd', 'e', 'f'], { ...content(''), image });
  const seen = [];
  for (let after: string | null = ''; after !== null;) {
    const page = await templates.list('default', { limit: 1000, after });
    expect(JSON.stringify(page).length).toBeLessThan(MIB);
    seen.push(...page.templates.map(({ name }) => name));
    after = page.next;
  }
  expect(seen).toEqual(['a', 'b', 'base', 'c', 'd', 'e', 'f']);
});
