// Keys, quotas, budgets, the audit log and bills, on two replicas of each service.
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { api, parseUsd } from '@offshoot/contracts';
import { startStack, waitFor } from '@offshoot/testing';

let stack, root;
const clients = [];
let made = 0;

const refused = (code, message = /./) => ({ code, message: expect.stringMatching(message) });
const outcomeOf = (attempt) =>
  attempt.then(
    () => 'ok',
    ({ code }) => code,
  );

async function keyOf(request, maker = root) {
  const key = await maker.call('key.create', request);
  const client = await stack.connect('nats', 0, key.secret);
  clients.push(client);
  return Object.assign(client, { key });
}

/** A new project, with a key that can do all within it. */
async function projectWith(quota = {}) {
  const { name: project } = await root.call('project.create', { name: `p${made++}`, quota });
  const own = await keyOf({
    project,
    scopes: ['exec', 'sandboxes', 'templates', 'usage', 'admin'],
  });
  const create = (more = {}) => own.call('sandbox.create', { template: 'base', ...more });
  const log = async (kind) => (await root.call('audit.list', { project, kind })).entries;
  return { project, own, create, log };
}

beforeAll(async () => {
  stack = await startStack({
    booted: true,
    replicas: 2,
    env: { OFFSHOOT_STORAGE_SAMPLE_MS: '500' },
  });
  root = stack.client;
});
afterEach(async () => {
  for (const client of clients.splice(0)) {
    const { sandboxes = [] } = await client.call('sandbox.list', {}).catch(() => ({}));
    for (const { id } of sandboxes) await outcomeOf(client.call('sandbox.delete', { id }));
    await client.close();
  }
});
afterAll(() => stack?.stop());

test('each scope opens its own operations and no others', async () => {
  const opened = async (...scopes) => {
    const client = await keyOf({ scopes });
    const outcomes = await Promise.all(
      Object.keys(api).map(async (name) => [name, await outcomeOf(client.call(name, { no: 1 }))]),
    );
    return outcomes.filter(([, code]) => code !== 'permission_denied').map(([name]) => name);
  };
  const read = await opened('read');
  expect(read.sort()).toEqual([
    ...['artifact.list', 'group.get', 'group.list'],
    ...['job.get', 'job.list', 'job.read', 'project.list', 'sandbox.get'],
    ...['sandbox.list', 'sandbox.metrics', 'secret.list', 'template.get', 'template.list'],
    ...['trace.get', 'volume.get', 'volume.list'],
  ]);
  const all = [...read];
  for (const [scope, pattern] of Object.entries({
    exec: /^((sandbox|group)\.exec|port\.url|artifact\.(create|link)|(command|shell|file|watch|history)\..*)$/,
    sandboxes: /^((sandbox|group)\.(?!exec|grade).*|port\.set|volume\..*|artifact\.delete)$/,
    secrets: /^secret\./,
    templates: /^(template|upload|job)\./,
    usage: /^(usage\..*|rate\.list|quota\.get)$/,
    admin: /^(key|audit)\./,
    operator: /^((node|store)\..*|project\.create|quota\.set|rate\.set)$/,
  })) {
    const more = (await opened(scope)).filter((name) => !read.includes(name));
    for (const name of more) expect(name).toMatch(pattern);
    all.push(...more);
  }
  const withBoth = (await opened('exec', 'sandboxes')).filter((name) => !all.includes(name));
  expect(withBoth).toEqual(['sandbox.grade']);
  expect([...all, ...withBoth].sort()).toEqual(Object.keys(api).sort());
});

test('a key is stored only as a hash, made once for each idempotency key, and outlives a restart', async () => {
  const { project } = await projectWith();
  const make = () => root.call('key.create', { project, name: 'ci' }, { idempotencyKey: 'k' });
  const [key, twin] = await Promise.all([make(), make()]);
  expect([twin, await make()]).toEqual([key, key]);
  const { secret, ...listed } = key;
  const first = await root.call('key.list', { project, limit: 1 });
  expect(await root.call('key.list', { project, after: first.next })).toEqual({
    keys: [listed],
    next: null,
  });

  const client = await stack.connect('http', 60_000, secret);
  clients.push(client);
  await stack.restart('redis');
  expect(await client.call('project.list', {})).toMatchObject({ projects: [{ name: project }] });
  const stored = ['redis', 'logs', 'nats']
    .flatMap((dir) => readdirSync(join(stack.home, dir), { recursive: true, withFileTypes: true }))
    .filter((entry) => entry.isFile())
    .map((entry) => readFileSync(join(entry.parentPath, entry.name), 'latin1'))
    .join();
  expect(stored).toContain(key.id);
  expect(stored).not.toContain(secret.slice(4));
  for (const name of ['gateway', 'gateway-2', 'scheduler', 'scheduler-2']) {
    const { url } = await stack.ready(name);
    await waitFor(async () => (await fetch(`${url}/readyz`)).ok);
  }
});

test('no key makes or revokes one that can do more, or that outlasts it', async () => {
  const { project, own } = await projectWith();
  const admin = await keyOf({ project, scopes: ['admin', 'read'], expiresInMs: 3600_000 });
  const make = (request) => admin.call('key.create', request);
  await expect(make({})).rejects.toMatchObject(refused('permission_denied', /"exec"/));
  await expect(make({ scopes: ['read'], expiresInMs: 7200_000 })).rejects.toMatchObject(
    refused('permission_denied', /outlasts/),
  );
  expect(await make({ scopes: ['read'] })).toMatchObject({
    project,
    expiresAt: admin.key.expiresAt,
    createdBy: admin.key.id,
  });
  await expect(admin.call('key.revoke', { id: own.key.id })).rejects.toMatchObject(
    refused('permission_denied'),
  );
  await expect(root.call('key.create', { project, scopes: ['operator'] })).rejects.toMatchObject(
    refused('invalid_request', /only a key of the project default/),
  );
  await expect(root.call('key.create', { project: 'none' })).rejects.toMatchObject(
    refused('not_found'),
  );
  await expect(root.call('project.create', { name: project })).rejects.toMatchObject(
    refused('already_exists'),
  );
  const brief = await keyOf({ project, expiresInMs: 1 });
  await waitFor(() =>
    expect(brief.call('sandbox.list', {})).rejects.toMatchObject(
      refused('unauthenticated', /expired/),
    ),
  );
});

test('a key for one sandbox reaches it alone, and revoking it cuts its open tunnel', async () => {
  const { own, create, log } = await projectWith();
  const [{ id }, other] = await Promise.all([create(), create()]);
  const agent = await keyOf({ sandboxId: id, scopes: ['exec', 'sandboxes'] }, own);
  expect((await agent.call('sandbox.exec', { id, script: 'echo hunter2' })).stdout).toBe(
    'hunter2\n',
  );
  await agent.upload({ id, path: '/tmp/a' }, 'a');
  expect(await outcomeOf(agent.call('sandbox.exec', { id: other.id, script: ':' }))).toBe(
    'not_found',
  );
  expect(await outcomeOf(agent.download({ id: other.id, path: '/etc/passwd' }))).toBe('not_found');
  for (const [name, request] of Object.entries({
    'sandbox.list': {},
    'sandbox.create': { template: 'base' },
    'template.list': {},

    'sandbox.fork': { id },
    'sandbox.snapshot': { id, name: 'x' },
    'key.create': {},
    'sandbox.update': { id, network: {} },
  })) {
    await expect(agent.call(name, request), name).rejects.toMatchObject(
      refused('permission_denied'),
    );
  }

  await agent.call('command.start', { id, script: 'python3 -m http.server 8000' });
  // Each refused tunnel would be an entry, and push the others off the log's first page.
  await agent.call('sandbox.exec', {
    id,
    script: 'until : </dev/tcp/127.0.0.1/8000; do sleep 0.1; done',
  });
  const tunnel = await agent.tunnel({ id, port: 8000 });
  const closed = once(tunnel.resume(), 'end').catch(() => undefined);
  const { revokedAt } = await own.call('key.revoke', { id: agent.key.id });
  await closed;
  tunnel.destroy();
  for (let tries = 0; tries < 6; tries++) {
    await expect(agent.call('sandbox.get', { id })).rejects.toMatchObject(
      refused('unauthenticated', /revoked/),
    );
  }
  expect(await own.call('key.revoke', { id: agent.key.id })).toMatchObject({ revokedAt });

  const entry = (kind, keyId, operation, target, outcome = 'ok') =>
    expect.objectContaining({ kind, keyId, operation, target, outcome });
  await waitFor(async () => {
    const entries = await log();
    expect(entries).toEqual(
      expect.arrayContaining([
        entry('admin', 'root', 'project.create', own.key.project),
        entry('admin', own.key.id, 'key.create', agent.key.id),
        entry('admin', own.key.id, 'key.revoke', agent.key.id),
        entry('resource', own.key.id, 'sandbox.create', id),
        entry('guest', agent.key.id, 'sandbox.exec', id),
        entry('guest', agent.key.id, 'file.upload', id),
        entry('denial', agent.key.id, 'sandbox.exec', other.id, 'not_found'),
        entry('denial', agent.key.id, 'sandbox.fork', null, 'permission_denied'),
      ]),
    );
    const late = entries.filter(({ outcome }) => outcome === 'unauthenticated');
    expect(late.reduce((sum, { count }) => sum + count, 0)).toBe(6);
    expect(JSON.stringify(entries)).not.toContain('hunter2');
    const paged = [];
    for (let after; after !== null;) {
      const page = await own.call('audit.list', { limit: 4, after });
      paged.push(...page.entries);
      after = page.next;
    }
    expect(paged).toEqual(entries);
  });
});

test('racing starts never pass a quota, and a pause or a delete gives room back', async () => {
  const { project, own, create, log } = await projectWith({ runningSandboxes: 3, sandboxes: 4 });
  const outcomes = await Promise.all(Array.from({ length: 8 }, () => outcomeOf(create())));
  expect(outcomes.sort()).toEqual([...Array(3).fill('ok'), ...Array(5).fill('quota_exceeded')]);
  const [{ id }, second] = (await own.call('sandbox.list', {})).sandboxes;
  const over = (name) => refused('quota_exceeded', new RegExp(`"${name}"`));

  await own.call('sandbox.pause', { id });
  await expect(own.call('sandbox.fork', { id, count: 2 })).rejects.toMatchObject({
    code: 'quota_exceeded',
  });
  const [child] = (await own.call('sandbox.fork', { id })).sandboxes;
  await expect(own.call('sandbox.resume', { id })).rejects.toMatchObject(over('runningSandboxes'));
  await own.call('sandbox.pause', { id: second.id });
  await expect(create()).rejects.toMatchObject(over('sandboxes'));
  await own.call('sandbox.delete', { id: child.id });
  expect((await own.call('quota.get', {})).used).toMatchObject({
    sandboxes: 3,
    runningSandboxes: 1,
    vcpus: 1,
    memoryMib: 512,
  });

  await root.call('quota.set', { project, runningSandboxes: null, vcpus: 2 });
  await expect(create({ vcpus: 2 })).rejects.toMatchObject(over('vcpus'));
  await root.call('quota.set', { project, memoryMib: 1023 });
  await expect(own.call('sandbox.resume', { id })).rejects.toMatchObject(over('memoryMib'));
  await root.call('quota.set', { project, memoryMib: 1024 });
  expect(await own.call('sandbox.resume', { id })).toMatchObject({ state: 'running' });
  await waitFor(async () =>
    expect((await log('denial')).reduce((sum, { count }) => sum + count, 0)).toBe(10),
  );
});

test('the rate is shared by all keys and replicas of a project', async () => {
  const { project, own } = await projectWith({ requestsPerSecond: 5 });
  const both = [own, await keyOf({ project })];
  const startMs = Date.now();
  const outcomes = await Promise.all(
    Array.from({ length: 200 }, (_, n) => outcomeOf(both[n % 2].call('project.list', {}))),
  );
  const passed = outcomes.filter((outcome) => outcome === 'ok').length;
  expect(passed).toBeGreaterThanOrEqual(5);
  expect(passed).toBeLessThanOrEqual(6 + (5 * (Date.now() - startMs)) / 1000);
  expect(outcomes.filter((outcome) => !['ok', 'limit_exceeded'].includes(outcome))).toEqual([]);
  await waitFor(() => own.call('project.list', {}));
});

test('stored bytes are billed and held to their quota, which never stops a pause or a resume', async () => {
  const { own, create } = await projectWith({ storageMib: 4 });
  const { id } = await create();
  await own.call('sandbox.exec', { id, script: 'head -c 8M /dev/urandom >/tmp/data' });
  await own.call('sandbox.pause', { id, durable: true });
  expect((await own.call('quota.get', {})).used.storageMib).toBeGreaterThan(8);
  for (const attempt of [create, () => own.call('sandbox.snapshot', { id, name: 'more' })]) {
    await expect(attempt()).rejects.toMatchObject(refused('quota_exceeded', /"storageMib"/));
  }
  await waitFor(async () => (await own.call('usage.get', {})).storageUsd !== '0');
  await own.call('sandbox.resume', { id });
  await own.call('sandbox.pause', { id });
  await own.call('sandbox.delete', { id });
  await waitFor(async () => (await own.call('quota.get', {})).used.storageMib === 0);
  expect(await create()).toMatchObject({ state: 'running' });
});

test('a spent budget pauses sandboxes and deletes none, and a larger one lets them go on', async () => {
  const { project, own, create, log } = await projectWith();
  const [{ id }, bystander] = await Promise.all([create({ onTimeout: 'delete' }), stack.create()]);
  await own.call('sandbox.exec', { id, script: 'echo kept >/dev/shm/work' });
  await root.call('quota.set', { project, budgetUsd: '0.000005' });
  const paused = await waitFor(async () => {
    const sandbox = await own.call('sandbox.get', { id });
    return sandbox.state === 'paused' && sandbox;
  });
  expect(paused.cause).toContain('budget of $0.000005');
  expect(await root.call('sandbox.delete', { id: bystander })).toMatchObject({
    cause: null,
    epoch: 1,
  });
  const spent = refused('quota_exceeded', /budget/);
  await expect(own.call('sandbox.resume', { id })).rejects.toMatchObject(spent);
  await expect(create()).rejects.toMatchObject(spent);
  await waitFor(async () =>
    expect(await log('resource')).toContainEqual(
      expect.objectContaining({ keyId: null, operation: 'sandbox.pause', target: id }),
    ),
  );

  await root.call('quota.set', { project, budgetUsd: '1' });
  await own.call('sandbox.resume', { id });
  expect((await own.call('sandbox.exec', { id, script: 'cat /dev/shm/work' })).stdout).toBe(
    'kept\n',
  );
});

test('the CLI makes a project and a key, and its bill is exact, free while paused, and safe as CSV', async () => {
  expect(await stack.cli('project', 'create', 'lab', '--running', '2', '--budget', '$5.00')).toBe(
    'lab\n',
  );
  const secret = await stack.cli(
    'key',
    'create',
    '--project',
    'lab',
    '--scope',
    'sandboxes',
    'usage',
  );
  const lab = await stack.connect('http', 0, secret.trim());
  clients.push(lab);
  const labels = { team: '=cmd|"a",b' };
  const { id } = await lab.call('sandbox.create', { template: 'base', labels });
  const { updatedAt } = await lab.call('sandbox.pause', { id });
  const usage = (...flags) => stack.cli('usage', '--project', 'lab', ...flags);
  const bill = async (...flags) => JSON.parse(await usage('--sandbox', id, '--json', ...flags));
  await waitFor(async () => (await bill()).runningSeconds > 0);
  const later = new Date(Date.parse(updatedAt) + 1).toISOString();
  expect(await bill('--from', later)).toMatchObject({ runningSeconds: 0, costUsd: '0' });

  const { runningSeconds, costUsd } = await waitFor(async () => {
    const [first, second] = [await bill(), await bill()];
    return first.costUsd === second.costUsd && first;
  });
  expect(parseUsd(costUsd)).toBe(BigInt(Math.round(runningSeconds * 1000)) * 2500n);
  await stack.cli('rate', 'set', '--size', '1x512=9');
  expect(await stack.cli('rate', 'ls')).toContain('1x512=9');
  await stack.restart('metering');
  await stack.restart('metering-2');
  expect(await usage('--template', 'base', '--by', 'label:team,sandbox', '--csv')).toBe(
    'label:team,sandbox,sandboxes,runningSeconds,storageGibHours,computeUsd,storageUsd,costUsd\n' +
      `"'=cmd|""a"",b",${id},1,${runningSeconds},0,${costUsd},0,${costUsd}\n`,
  );
  expect(await stack.cli('usage', '--all-projects', '--by', 'project')).toMatch(/^lab +1 /m);
  expect(await stack.cli('quota', '--project', 'lab')).toMatch(/^budgetUsd +5 +0\.0/m);
  expect(await stack.cli('audit', '--project', 'lab', '--kind', 'admin')).toMatch(
    /root +key\.create/,
  );
  expect(await stack.cli('key', 'ls', '--project', 'lab')).toMatch(/active +sandboxes,usage/);
});
