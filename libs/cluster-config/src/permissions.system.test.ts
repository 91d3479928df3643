import { connect } from 'node:net';
import { afterAll, beforeAll, expect, test } from 'vitest';
import * as contracts from '@offshoot/contracts';
import { ConfiguredCluster } from '@offshoot/testing';
import { ownerOf, SERVICES } from './permissions';
import { RIGHTS } from './rights';

const cluster = new ConfiguredCluster();
beforeAll(async () => {
  await cluster.init({ tls: false, nodes: ['a', 'b'], clients: ['other'] });
  await cluster.startNats();
});
afterAll(() => cluster.stop());

const NODES = ['vm-host.a', 'vm-host.b'];
const OWN = [...SERVICES.filter((name) => name !== 'vm-host'), ...NODES];
const USERS = [...OWN, 'client', 'client-other'];

/** What the server says to these lines. No client library stands between them and its verdict. */
async function say(login: object, lines: string[]): Promise<string> {
  const { hostname, port } = new URL(cluster.env('client').OFFSHOOT_NATS_URL!);
  const socket = connect(Number(port), hostname);
  const hello = `CONNECT ${JSON.stringify({ verbose: false, ...login })}`;
  socket.write([hello, ...lines, 'PING', ''].join('\r\n'));
  let answer = '';
  for await (const chunk of socket) if (/PONG|Authorization/.test((answer += chunk))) break;
  return answer;
}

/** Those of `subjects` that the server lets the user publish or subscribe to. */
async function allowed(user: string, verb: 'PUB' | 'SUB', subjects: string[]) {
  const lines = subjects.map((each, id) =>
    verb === 'PUB' ? `PUB ${each} 0\r\n` : `SUB ${each} ${id}`,
  );
  const answer = await say({ user, pass: cluster.env(user).OFFSHOOT_NATS_PASSWORD }, lines);
  expect(answer).toContain('PONG');
  return subjects.filter((subject) => !answer.includes(`to "${subject}"`));
}

async function whoMay(verb: 'PUB' | 'SUB', subject: string) {
  const verdicts = await Promise.all(USERS.map((user) => allowed(user, verb, [subject])));
  return USERS.filter((_, index) => verdicts[index]!.length > 0);
}

const calls = Object.entries(contracts)
  .filter(([name]) => name === 'forwarded' || (name.endsWith('Calls') && name !== 'traceCalls'))
  .flatMap(([, group]) => Object.values(group) as contracts.Call[]);
const subjectOf = (call: contracts.Call) =>
  contracts.internalSubject(call, ownerOf(call) === 'vm-host' ? 'a' : undefined);
const INTERNAL = [...new Set(calls.map(subjectOf))].sort();

test('nobody gets in without the password of that user', async () => {
  const pass = cluster.env('client').OFFSHOOT_NATS_PASSWORD;
  for (const login of [{}, { user: 'gateway', pass }, { user: 'vm-host', pass }]) {
    expect(await say(login, [])).toContain('Authorization Violation');
  }
});

test('a platform reaches the public subjects and its own inbox, and nothing else', async () => {
  const closed = [
    ...INTERNAL,
    ...OWN.flatMap((user) => [`_offshoot.replies.${user}.x.y`, `_offshoot.streams.${user}.x`]),
    ...['_offshoot.each.trace.spans.all', '_INBOX.x', '_INBOX_client-other.x', 'x'],
    ...['$JS.API.INFO', '$JS.API.CONSUMER.CREATE.OFFSHOOT_EVENTS', '$KV.offshoot_ledger.x'],
    ...['$JS.API.STREAM.MSG.GET.OFFSHOOT_EVENTS', '$SYS.REQ.SERVER.PING'],
    'offshoot.events.v1.other.x.lost',
  ];
  const [call, inbox] = ['offshoot.v1.sandbox.create', '_INBOX_client.x'];
  const event = 'offshoot.events.v1.default.x.lost';
  const wide = ['>', '*.>', '*.x', 'offshoot.>', 'offshoot.events.v1.*.>', '_offshoot.>', '$JS.>'];
  expect(await allowed('client', 'PUB', [call, inbox, event, ...closed])).toEqual([call]);
  const heard = await allowed('client', 'SUB', [call, inbox, event, ...closed, ...wide]);
  expect(heard).toEqual([inbox, event]);
});

test.each(OWN)('%s makes the calls of its row, and serves its own', async (user) => {
  const service = user.split('.')[0] as contracts.Owner;
  const subjects = (some: contracts.Call[]) => [...new Set(some.map(subjectOf))].sort();
  const own = calls.filter((call) => ownerOf(call) === service);
  const made = [...RIGHTS[service].calls, ...(service === 'vm-host' ? [] : own)];
  expect(await allowed(user, 'PUB', INTERNAL)).toEqual(subjects(made));
  expect(await allowed(user, 'SUB', INTERNAL)).toEqual(user === 'vm-host.b' ? [] : subjects(own));
});

test.each([
  ['PUB', 'offshoot.v1.sandbox.create', ['client', 'client-other']],
  ['SUB', 'offshoot.v1.sandbox.create', ['gateway']],
  ['PUB', '_INBOX_client.x', ['gateway']],
  ['SUB', 'offshoot.events.v1.other.x.lost', ['gateway', 'client-other']],
  ['SUB', 'offshoot.events.v1.default.x.lost', ['gateway', 'client']],
  ['SUB', '_INBOX_client.x', ['client']],
  ['PUB', subjectOf(contracts.forwarded['sandbox.delete']), ['gateway', 'scheduler']],
  ['PUB', subjectOf(contracts.vmHostCalls.destroy), ['scheduler']],
  ['SUB', '_offshoot.replies.vm-host.a.x.y', ['vm-host.a']],
  ['SUB', '_offshoot.replies.scheduler.x.y', ['scheduler']],
  ['SUB', '_offshoot.streams.metering.x', ['metering']],
  ['PUB', 'offshoot.events.v1.default.x.lost', ['scheduler']],
  ['PUB', '$KV.offshoot_ledger.x', ['metering']],
  ['PUB', '$JS.API.CONSUMER.MSG.NEXT.OFFSHOOT_EVENTS.metering', ['metering']],
  ['PUB', '$JS.API.STREAM.DELETE.OFFSHOOT_EVENTS', []],
  ['PUB', '$JS.API.STREAM.PURGE.KV_offshoot_ledger', []],
  ['PUB', '$JS.API.STREAM.CREATE.other', []],
  ['SUB', '_offshoot.>', []],
  ['SUB', '_offshoot.vm-host.>', []],
  ['SUB', '_offshoot.vm-host.*.*', []],
] as const)('%s %s is for %j alone', async (verb, subject, users) => {
  expect(await whoMay(verb, subject)).toEqual(users);
});
