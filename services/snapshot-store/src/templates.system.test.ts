import { beforeEach, expect, test } from 'vitest';
import { snapshotStoreCalls as calls } from '@offshoot/contracts';
import { fakeImage } from '@offshoot/testing';
import { blobOf, holdAt, named, portable, useServers, type Rig } from './test-rig';

const { openRig } = useServers();
let rig: Rig;
beforeEach(async () => void (rig = await openRig()));

const register = (names: string[], mark = '', project = 'default') => {
  const image = fakeImage({ defaults: { env: { mark } } });
  return rig.call(calls.register, { project, names, source: 'test', sizes: {}, image });
};
const names = async (project = 'default') =>
  (await rig.operate('template.list', {}, { project })).templates.map(({ name }) => name);
const find = (template: string, project = 'default') => rig.call(calls.find, { project, template });
const resolve = (template: string, diskMib?: number) =>
  rig.call(calls.resolve, { project: 'default', template, diskMib });
const remove = (name: string, operationId = name) =>
  rig.operate('template.delete', { name }, { operationId });
const commit = (id: string, name: string, project?: string) =>
  rig.call(calls.commit, portable(id, named(name, project)).manifest);

test('tags move, and an id stands for all its names', async () => {
  const first = await register(['web:latest', 'web:v1'], 'one');
  const second = await register(['web'], 'two');
  await rig.operate('template.tag', { name: 'web:v1', as: 'other' });
  expect(await names()).toEqual(['base', 'other', 'web', 'web:v1']);
  expect([(await find('web:latest'))?.id, (await find('other'))?.id]).toEqual([
    second.id,
    first.id,
  ]);

  await remove(first.id);
  for (let retry = 0; retry < 4; retry++) expect((await remove(first.id)).id).toBe(first.id);
  await expect(remove(first.id, 'another')).rejects.toMatchObject({ code: 'not_found' });
  await expect(remove('base')).rejects.toMatchObject({ code: 'permission_denied' });
  await rig.redis.flushall();
  expect(await names()).toEqual(['base', 'web']);
});

test('a project sees no other project’s templates', async () => {
  const { id } = await register(['web'], 'one', 'theirs');
  await commit('one', 'warm', 'theirs');
  expect([await names(), await find(id), await find('one')]).toEqual([['base'], null, null]);
  expect(await names('theirs')).toEqual(['base', 'warm', 'web']);
});

test('a name goes to one snapshot, and is free again once that is deleted', async () => {
  const race = await Promise.allSettled(['a', 'b', 'c', 'd'].map((id) => commit(id, 'warm')));
  expect(race.filter(({ status }) => status === 'fulfilled')).toHaveLength(1);
  const { id } = await remove('warm');
  await commit('again', 'warm');
  await commit(id, 'warm');
  expect([(await remove('warm')).id, (await find('warm'))?.id]).toEqual([id, 'again']);
});

test('a snapshot and an image never share a name', async () => {
  const { reached, release } = holdAt(rig.replicas, /^before put templates/);
  const registering = register(['raced']);
  await reached;
  await commit('one', 'raced');
  release();
  await expect(registering).rejects.toMatchObject({ code: 'already_exists' });
  await register(['web']);
  for (const attempt of [() => commit('two', 'web'), () => register(['free', 'base:latest'])]) {
    await expect(attempt()).rejects.toMatchObject({ code: 'already_exists' });
  }
  expect(await names()).toEqual(['base', 'raced', 'web']);
  expect(await rig.store.list('templates')).toHaveLength(1);
});

test('a reference is imported once, however it is spelt, and again only for a smaller disk', async () => {
  for (const text of ['python:3.12', 'library/python:3.12', 'docker.io/python:3.12']) {
    await resolve(text);
  }
  for (const diskMib of [16_384, 1024, 2048, undefined]) await resolve('python:3.12', diskMib);
  const reference = 'docker.io/library/python:3.12';
  expect(rig.imports).toMatchObject([
    { reference },
    { reference: `${reference}@${blobOf('manifest').digest}`, diskMib: 1024 },
  ]);
  expect(await names()).toEqual(['base', reference]);
});

test('a mistyped name or tag pulls nothing', async () => {
  await register(['web:v1']);
  for (const text of ['ubuntu', 'web', 'web:v2', 'base:v2', '../x', 'a b/c']) {
    await expect(resolve(text)).rejects.toMatchObject({ code: 'not_found' });
  }
  await expect(resolve('web:v2')).rejects.toThrow(/only web:v1/);
  expect(rig.imports).toEqual([]);
});

test('a page of the list fits a message, and the pages miss nothing', async () => {
  const { config } = fakeImage();
  const image = fakeImage({ config: { ...config, labels: { long: 'x'.repeat(200_000) } } });
  const content = { project: 'default', source: 'test', sizes: {}, image };
  await rig.call(calls.register, { names: ['a', 'b', 'c', 'd', 'e', 'f'], ...content });
  const seen = [];
  for (let after: string | null = ''; after !== null;) {
    const request: { after?: string } = after ? { after } : {};
    const page = await rig.operate('template.list', request);
    expect(JSON.stringify(page).length).toBeLessThan(2 ** 20);
    seen.push(...page.templates.map(({ name }) => name));
    after = page.next;
  }
  expect(seen).toEqual(['a', 'b', 'base', 'c', 'd', 'e', 'f']);
});
