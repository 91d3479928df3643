import * as dns from 'dns-packet';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Reach } from './reach';
import { resolve } from './resolver';

const queryOf = (name, type = 'A') =>
  dns.encode({ type: 'query', id: 7, questions: [{ name, type }] });

/** A resolver before a fake server, which has `count` addresses for every name. */
function resolverOf(policy, { hosts = [], count = 1 } = {}) {
  const asked = [];
  const reach = new Reach({ allow: [], deny: [], ...policy }, { opened: [], closed: [] });
  const slot = { reach, questions: 0, broker: { hosts: async () => hosts } };
  const ask = async (question) => {
    asked.push(question.name);
    const answers = Array(count).fill({ type: 'A', name: question.name, data: '203.0.113.1' });
    return dns.encode({ type: 'response', id: 999, questions: [question], answers });
  };
  const send = (query, over = 'udp') => resolve(slot, query, over, ask);
  const lookUp = async (...question) => {
    const { id, rcode, answers } = dns.decode(await send(queryOf(...question)));
    expect(id).toBe(7);
    return answers[0]?.data ?? rcode;
  };
  return { asked, send, lookUp };
}

test('a name leads to the proxy only if it has a secret, or only its name allows it', async () => {
  const open = resolverOf({ mode: 'internet' }, { hosts: ['*.secret.test'] });
  expect(await open.lookUp('plain.test')).toBe('203.0.113.1');
  expect(await open.lookUp('A.Secret.Test')).toBe('192.0.0.1');
  expect(await open.lookUp('plain.test', 'AAAA')).toBe('NOERROR');
  expect(await resolverOf({ mode: 'allowlist', allow: ['a.test'] }).lookUp('a.test')).toBe(
    '192.0.0.1',
  );
  const both = resolverOf({ mode: 'allowlist', allow: ['a.test', '203.0.113.0/24'] });
  expect(await both.lookUp('a.test')).toBe('203.0.113.1');
});

test('a long answer is cut over UDP and whole over TCP, and a flood is dropped', async () => {
  const { send } = resolverOf({ mode: 'internet' }, { count: 60 });
  expect(dns.decode(await send(queryOf('a.test')))).toMatchObject({ flag_tc: true, answers: [] });
  expect(dns.decode(await send(queryOf('a.test'), 'tcp')).answers).toHaveLength(60);
  const replies = await Promise.all(Array.from({ length: 100 }, () => send(queryOf('a.test'))));
  expect(replies.filter(Boolean)).toHaveLength(64);
});

test('no bytes make it fail, or carry a name out that the allowlist lacks', async () => {
  const { send, asked } = resolverOf({ mode: 'allowlist', allow: ['api.test'] });
  const changes = fc.array(fc.tuple(fc.nat(25), fc.nat(255)), { maxLength: 3 });
  const mutated = changes.map((all) =>
    all.reduce((bytes, [at, to]) => bytes.fill(to, at, at + 1), queryOf('api.test')),
  );
  await fc.assert(
    fc.asyncProperty(fc.oneof(mutated, fc.uint8Array().map(Buffer.from)), async (query) => {
      await send(query);
    }),
    { seed: 1, numRuns: 5000 },
  );
  expect(new Set(asked.map((name) => name.toLowerCase().replace(/\.$/, '')))).toEqual(
    new Set(['api.test']),
  );
});
