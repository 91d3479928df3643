import { expect, test } from 'vitest';
import { Nodes } from './nodes';

function setUp() {
  const clock = { ms: 0 };
  const fakeRedis: any = { hset: async () => 1 };
  const nodes = new Nodes(fakeRedis, { suspectMs: 10, leaseMs: 100 }, () => clock.ms);
  const beat = (id: string, status = {}, incarnation = 'one') =>
    nodes.hear({
      incarnation,
      url: '',
      status: { id, state: 'ready', sandboxes: 0, maxSandboxes: 10, ...status } as any,
    });
  return { clock, nodes, beat };
}

test('a node needs checking when it is new, restarted, or back from a whole lease of silence', () => {
  const { clock, nodes, beat } = setUp();
  expect([beat('a'), beat('a'), beat('a', {}, 'two')]).toEqual([true, false, true]);
  clock.ms = 50;
  expect([nodes.list()[0]!.state, nodes.dead()]).toEqual(['down', []]);
  clock.ms = 101;
  expect([nodes.dead(), beat('a', {}, 'two'), nodes.dead()]).toEqual([['a'], true, []]);
  clock.ms = 500;
  nodes.excuseSilence();
  expect(nodes.dead()).toEqual([]);
});

test('placement takes the least full ready node, and counts starts in flight', () => {
  const { clock, nodes, beat } = setUp();
  beat('a', { sandboxes: 2 });
  beat('b');
  beat('c', { state: 'draining' });
  const picks = [1, 2, 3, 4].map(() => {
    const id = nodes.pick();
    void nodes.counting(id, () => new Promise(() => undefined));
    return id;
  });
  expect(picks).toEqual(['b', 'b', 'a', 'b']);
  expect(() => nodes.requireReady('c')).toThrow('is draining');
  clock.ms = 11;
  expect(() => nodes.pick()).toThrow('no node is ready');
});
