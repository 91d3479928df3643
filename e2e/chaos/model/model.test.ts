import { describe, expect, test } from 'vitest';
import { OffshootError, type Sandbox } from '@offshoot/sdk';
import { fakeSandbox } from '@offshoot/testing';
import { doubleRuns, Patience, untruths, type Guest } from './guests';
import { Harms, type Effect } from './harms';
import { leaksIn, type Inventory, type NodeInventory } from './leaks';
import { SandboxModel } from './sandbox-model';

const LEASE_MS = 10_000;
const breaks = (rule: string) => expect.objectContaining({ rule });

/** A sandbox on node `a`, and a clock that each step moves on. */
function story() {
  let nowMs = 1_000_000;
  const now = () => nowMs;
  const tick = (ms = 100) => (nowMs += ms);
  const harms = new Harms(LEASE_MS, now);
  const excused: string[] = [];
  const context = {
    harms,
    now,
    hosts: () => [],
    excuse: (_: string, what: string, fault: string) => void excused.push(`${what}: ${fault}`),
  };
  const record = fakeSandbox({ id: 'box', nodeId: 'a', state: 'running' });
  const model = new SandboxModel(context, record, { atMs: now() });
  const see = (change: Partial<Sandbox>) =>
    model.see({ ...model.record, ...change, sequence: model.record.sequence + 1 }, tick());
  return {
    model,
    excused,
    see,
    tick,
    write(path: string) {
      model.wrote({ path, sizeBytes: 1, md5: path, ackedMs: tick() });
      model.answered(now());
    },
    checkpoint(snapshotId: string, durability: 'node' | 'store') {
      see({ snapshotId, durability });
      model.captured(model.record, tick(), durability === 'store');
      return tick();
    },
    fault(name: string, effect: Effect, forMs = 100) {
      tick();
      const end = harms.begin(name, effect);
      tick(forMs);
      end();
    },
    recover(capturedMs: number, snapshotId: string) {
      const [at, capturedAt] = [tick(), capturedMs].map((ms) => new Date(ms).toISOString());
      const recovery = { count: model.rewinds + 1, at: at!, capturedAt: capturedAt!, cause: 'x' };
      see({ state: 'running', epoch: model.record.epoch + 1, snapshotId, recovery });
    },
    finds: (...paths: string[]) => model.rewoundTo(new Map(paths.map((path) => [path, 1]))),
  };
}

/** `one` is in the store, `two` in a snapshot on the node, and `three` only in the guest. */
function threeWrites() {
  const s = story();
  s.write('one');
  const storedMs = s.checkpoint('s1', 'store');
  s.write('two');
  const localMs = s.checkpoint('s2', 'node');
  s.write('three');
  return { ...s, storedMs, localMs };
}

describe('writes', () => {
  test('a reboot may cost what no snapshot has', () => {
    const s = threeWrites();
    s.fault('reboot', { kind: 'killed', nodeId: 'a' });
    s.recover(s.localMs, 's2');
    s.finds('one', 'two');
    expect(s.model.writes.map(({ path }) => path)).toEqual(['one', 'two']);
    expect(s.excused).toEqual(['guest lost: reboot']);
  });

  test("a reboot may not cost a snapshot on the node, but the node's loss may", () => {
    const rewindAfter = (effect: Effect) => {
      const s = threeWrites();
      s.fault('reboot', { kind: 'killed', nodeId: 'a' });
      s.fault('other', effect);
      s.recover(s.storedMs, 's1');
      return () => s.finds('one');
    };
    expect(rewindAfter({ kind: 'wiped', nodeId: 'b' })).toThrow(breaks('lost-write'));
    expect(rewindAfter({ kind: 'wiped', nodeId: 'a' })).not.toThrow();
  });

  test('only damage in the store, to its own objects, may cost a stored snapshot', () => {
    const after = (effect: Effect) => {
      const s = threeWrites();
      s.fault('loss', { kind: 'killed', nodeId: 'a' });
      s.fault('loss', { kind: 'wiped', nodeId: 'a' });
      s.fault('damage', effect);
      s.see({ state: 'lost', cause: 'x' });
      return s.model.beyondRecovery();
    };
    const damaged = { kind: 'damaged', where: 'store', family: 'box' } as const;
    expect(after({ ...damaged, where: 'node' })).toBeUndefined();
    expect(after({ ...damaged, family: 'other' })).toBeUndefined();
    expect(after({ ...damaged, sandboxId: 'sibling' })).toBeUndefined();
    expect(after(damaged)).toBe('damage');
  });

  test('a rewind keeps all that it announces, and leaves no gap', () => {
    const rewound = (laterMs: number) => {
      const s = threeWrites();
      s.write('four');
      s.fault('kill', { kind: 'killed', nodeId: 'a' });
      s.recover(s.localMs + laterMs, 's3');
      return s;
    };
    expect(() => rewound(150).finds('one', 'two')).toThrow(breaks('lost-write'));
    expect(() => rewound(0).finds('one', 'two', 'four')).toThrow(breaks('lost-write'));
  });

  test('wrong bytes are never excused', () => {
    const s = threeWrites();
    s.fault('damage', { kind: 'damaged', where: 'store', family: 'box' });
    expect(() => s.model.read(s.model.writes[0]!, 'zeros')).toThrow(breaks('wrong-bytes'));
  });

  test('a missing file or a lower counter, with no recovery announced, is a silent rewind', () => {
    const s = threeWrites();
    s.model.counted(7);
    s.fault('reboot', { kind: 'killed', nodeId: 'a' });
    expect(() => s.model.read(s.model.writes[2]!, null)).toThrow(breaks('silent-rewind'));
    expect(() => s.model.counted(6)).toThrow(breaks('silent-rewind'));
  });

  test("after a rewind the counter is at least its snapshot's", () => {
    const s = story();
    s.model.counted(5);
    const capturedMs = s.checkpoint('s1', 'node');
    s.tick();
    s.model.counted(9);
    s.fault('kill', { kind: 'killed', nodeId: 'a' });
    s.recover(capturedMs, 's1');
    s.finds();
    expect(() => s.model.counted(4)).toThrow(breaks('silent-rewind'));
    s.model.counted(5);
  });
});

describe('losses and errors', () => {
  const lose = (s: ReturnType<typeof story>) => () => s.see({ state: 'lost', cause: 'x' });

  test.each<[string, Effect, number]>([
    ["another node's reboot", { kind: 'killed', nodeId: 'b' }, 100],
    ["a neighbour's VMM", { kind: 'killed', nodeId: 'a', sandboxId: 'other' }, 100],
    ['a short silence', { kind: 'silent', nodeId: 'a' }, 3000],
    ['a full store', { kind: 'full' }, 100],
  ])('%s explains no loss', (name, effect, forMs) => {
    const s = story();
    s.fault(name, effect, forMs);
    s.tick(60_000);
    expect(lose(s)).toThrow(breaks('unexplained-loss'));
  });

  test('nor does a fault that the guest has outlived', () => {
    const s = story();
    s.fault('kill', { kind: 'killed', nodeId: 'a' });
    s.write('later');
    expect(lose(s)).toThrow(breaks('unexplained-loss'));
  });

  test('short silences in a row can use up a lease', () => {
    const s = story();
    s.fault('cut', { kind: 'silent', nodeId: 'a' }, 3000);
    s.tick(4000);
    s.fault('kill nats', { kind: 'silent' }, 3000);
    lose(s)();
    expect(s.excused).toEqual(['guest lost: a lapsed lease']);
  });

  test.each([
    ['corrupt', { kind: 'damaged', where: 'node', family: 'box' }],
    ['no_space', { kind: 'full' }],
  ] as const)('%s needs its fault', (code, effect) => {
    const s = story();
    const refuse = () => s.model.refused('pause', new OffshootError(code, 'x'), 0, s.model.record);
    expect(refuse).toThrow(breaks('bad-error'));
    s.fault('it', effect);
    refuse();
    expect(s.excused).toEqual([`${code}: it`]);
  });

  test('no fault excuses a deletion, a record that goes back, or a loss with no cause', () => {
    const s = story();
    s.fault('reboot', { kind: 'killed', nodeId: 'a' });
    s.see({ epoch: 2 });
    expect(() => s.see({ state: 'deleted' })).toThrow(breaks('unexplained-loss'));
    expect(() => s.see({ epoch: 1 })).toThrow(breaks('false-record'));
    expect(() => s.model.see({ ...s.model.record, sequence: 0 }, 0)).toThrow(
      breaks('false-record'),
    );
    expect(() => s.see({ state: 'lost', cause: null })).toThrow(breaks('false-record'));
  });

  test('a rewind needs a fault too', () => {
    const s = threeWrites();
    expect(() => s.recover(s.localMs, 's2')).toThrow(breaks('unexplained-loss'));
  });

  test('a durable capture must be answered as stored', () => {
    const { model } = story();
    const reply = { ...model.record, snapshotId: 's1', durability: 'node' } as const;
    expect(() => model.captured(reply, 0, true)).toThrow(breaks('false-record'));
  });
});

describe('commands and usage', () => {
  test.each([
    ['ran-twice', { runs: 2 }],
    ['wrong-identity', { hostname: 'parent' }],
    ['wrong-identity', { clockMs: 1_000_000 - 6000 }],
    ['wrong-identity', { clockMs: 1_000_000 + 6000 }],
  ])('%s: %o', (rule, change) => {
    const { model } = story();
    const right = { runs: 1, hostname: 'box', clockMs: 1_000_000 };
    model.probed(right, 1_000_000);
    expect(() => model.probed({ ...right, ...change }, 1_000_000)).toThrow(breaks(rule));
  });

  test('nobody is billed below zero, or for longer than the sandbox has existed', () => {
    const { model, tick } = story();
    tick(2000);
    model.billed(2);
    for (const wrong of [-1, 3, NaN])
      expect(() => model.billed(wrong)).toThrow(breaks('bad-usage'));
  });
});

describe('guests', () => {
  const onA: Guest = { pid: 1, nodeId: 'a', sandboxId: 'box', frozen: false };
  const onB: Guest = { ...onA, pid: 2, nodeId: 'b' };

  test('two that are awake are a double run, unless it was a handover', () => {
    expect(doubleRuns(() => [onA, onB])).toEqual([breaks('double-run')]);
    expect(doubleRuns(() => [{ ...onA, frozen: true }, onB])).toEqual([]);
    expect(doubleRuns(() => [onA, { ...onB, sandboxId: 'other' }])).toEqual([]);
    const looks = [[onA, onB], [onB]];
    expect(doubleRuns(() => looks.shift()!)).toEqual([]);
  });

  test('records must agree with processes', () => {
    const box = (state: Sandbox['state']) => [fakeSandbox({ id: 'box', nodeId: 'a', state })];
    expect(untruths(box('running'), [onA])).toEqual([]);
    expect(untruths(box('lost'), [{ ...onA, frozen: true }])).toEqual([]);
    expect(untruths(box('running'), [{ ...onA, frozen: true }])).toHaveLength(1);
    expect(untruths(box('paused'), [onA])).toHaveLength(1);
    expect(untruths(box('resuming'), [])).toHaveLength(1);
    expect(untruths([], [onA])).toHaveLength(1);
  });

  test('an untruth counts once it has lasted', () => {
    const patience = new Patience(1000);
    patience.overdue(['brief', 'lasting'], 0);
    patience.overdue(['lasting'], 500);
    expect(patience.overdue(['brief', 'lasting'], 1500)).toEqual([breaks('false-record')]);
  });
});

describe('leaks', () => {
  const blob = (digit: string) => `blobs/sha256/${digit.repeat(64)}`;
  const node: NodeInventory = {
    id: 'a',
    daemons: ['node', 'blockd'],
    vmms: [null],
    jails: ['j1'],
    cgroups: ['/cpu/j1'],
    mounts: ['/run/blocks'],
    files: ['run/blockd.sock'],
  };
  const clean: Inventory = {
    nodes: [node],
    records: [],
    templates: [],
    redis: { 'scheduler:nodes': '["a"]' },
    objects: { 'boots/key.json': `sha256:${'1'.repeat(64)}`, [blob('1')]: '' },
    openUploads: [],
  };
  const onNode = (change: Partial<NodeInventory>) => ({ nodes: [{ ...node, ...change }] });

  test('a pool and a boot snapshot are none', () => {
    expect(leaksIn(clean, 1, ['box'])).toEqual([]);
  });

  test.each<[string, Partial<Inventory>]>([
    ['blockd', onNode({ daemons: ['node', 'blockd', 'blockd'] })],
    ['box', onNode({ vmms: ['box'] })],
    ['jails', onNode({ jails: ['j1', 'j2'] })],
    ['/cpu/j2', onNode({ cgroups: ['/cpu/j2'] })],
    ['/run/old', onNode({ mounts: ['/run/blocks', '/run/old'] })],
    ['x.lsmt', onNode({ files: ['layers/x.lsmt'] })],
    ['orphan', { records: ['orphan'] }],
    ['on-node', { redis: { 'scheduler:on-node:a': '["box"]' } }],
    [blob('2'), { objects: { ...clean.objects, [blob('2')]: '' } }],
    ['upload', { openUploads: [blob('3')] }],
  ])('%s is one', (name, change) => {
    expect(leaksIn({ ...clean, ...change }, 1, ['box'])).toEqual([expect.stringContaining(name)]);
  });
});
