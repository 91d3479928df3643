import { randomBytes } from 'node:crypto';
import { MAX_CHUNK_BYTES } from '@offshoot/contracts';
import { hello } from './floor/bare-vm';
import type { Floor, PlainSnapshot } from './floor/floor';
import { compare, timed, type Bench, type Row } from './measure';
import { Profile } from './profile';

const START_STEPS = ['expose layers', 'take VMM', 'restore guest', 'guest hello', 'record running'];
const CHILDREN = 8;
const MEMBERS = 32;
const MAX_GROUP_ROUNDS = 9;
/** What a guest writes to its memory before it is captured. */
const DIRTY_CHUNKS = 8;
const DIRTY_PATH = '/dev/shm/dirty';

async function bareRestore(
  floor: Floor,
  snapshot: PlainSnapshot,
  asClone: boolean,
): Promise<number> {
  const vm = await floor.spawn(snapshot);
  try {
    return (await timed(() => vm.restore(snapshot.deviceState).then(() => hello(vm, asClone)))).ms;
  } finally {
    await vm.end();
  }
}

async function dirty(write: (offset: number, bytes: Buffer) => Promise<unknown>): Promise<void> {
  for (let chunk = 0; chunk < DIRTY_CHUNKS; chunk++) {
    await write(chunk * MAX_CHUNK_BYTES, randomBytes(MAX_CHUNK_BYTES));
  }
}

export const dirtySandbox = ({ stack }: Pick<Bench, 'stack'>, id: string) =>
  dirty((offset, bytes) =>
    stack.client.call('file.write', {
      id,
      path: DIRTY_PATH,
      offset,
      data: bytes.toString('base64'),
      encoding: 'base64',
    }),
  );

export async function create({ stack, floor, traces, rounds }: Bench): Promise<Row> {
  const profile = new Profile(traces);
  const snapshot = await floor.flatten();
  const ours = async () => {
    const { ms } = await timed(() =>
      stack.client.call('sandbox.create', { template: 'base' }, profile.next()),
    );
    await stack.deleteAll();
    return ms;
  };
  const row = await compare(rounds, ours, () => bareRestore(floor, snapshot, true));
  floor.remove(snapshot.memory);
  return {
    ...row,
    notes: [
      ...row.notes,
      profile.describe([
        'gateway.sandbox.create',
        'scheduler.sandbox.create',
        'vm-host.start',
        'record starting',
        ...START_STEPS,
      ]),
    ],
  };
}

/** Each round resumes a new sandbox that has worked and paused, and the floor that same snapshot. */
export async function resume(bench: Bench): Promise<Row> {
  const { stack, floor, traces, rounds } = bench;
  const [profile, pauses] = [new Profile(traces), new Profile(traces)];
  let snapshot: PlainSnapshot;
  const ours = async () => {
    const id = await stack.create();
    await dirtySandbox(bench, id);
    const paused = await timed(() => stack.client.call('sandbox.pause', { id }, pauses.next()));
    snapshot = await floor.flatten(paused.result.snapshotId ?? '');
    const { ms } = await timed(() => stack.client.call('sandbox.resume', { id }, profile.next()));
    await stack.deleteAll();
    return ms;
  };
  const baseline = () =>
    bareRestore(floor, snapshot, false).finally(() => floor.remove(snapshot.memory));
  const row = await compare(rounds, ours, baseline);
  const pause = pauses.describe([
    'gateway.sandbox.pause',
    'guest stall',
    'keep snapshot',
    'end guest',
  ]);
  return {
    ...row,
    notes: [
      ...row.notes,
      profile.describe(['record resuming', ...START_STEPS]),
      `the pause before it, ${pause}`,
    ],
  };
}

async function bareFork(floor: Floor, count: number): Promise<number> {
  const [template, captured] = [await floor.flatten(), await floor.flatten()];
  const parent = await floor.spawn(template, captured.memory);
  const children = await Promise.all(Array.from({ length: count }, () => floor.spawn(captured)));
  try {
    await parent.restore(template.deviceState);
    await hello(parent, true);
    await dirty((offset, payload) =>
      parent.agent.call('file.write', { path: DIRTY_PATH, offset }, { payload }),
    );
    const { ms } = await timed(async () => {
      const state = await parent.capture();
      await Promise.all(children.map((vm) => vm.restore(state).then(() => hello(vm, true))));
    });
    return ms;
  } finally {
    await Promise.all([parent, ...children].map((vm) => vm.end()));
    floor.remove(template.memory, captured.memory);
  }
}

export async function fork(bench: Bench): Promise<Row> {
  const { stack, floor, traces, rounds } = bench;
  const profile = new Profile(traces);
  const ours = async () => {
    const id = await stack.create();
    await dirtySandbox(bench, id);
    const { ms } = await timed(() =>
      stack.client.call('sandbox.fork', { id, count: CHILDREN }, profile.next()),
    );
    await stack.deleteAll();
    return ms;
  };
  const row = await compare(rounds, ours, () => bareFork(floor, CHILDREN));
  return {
    ...row,
    notes: [...row.notes, profile.describe(['vm-host.fork-point', 'guest stall', ...START_STEPS])],
  };
}

export async function group(bench: Bench): Promise<Row> {
  const { stack, floor, traces, rounds } = bench;
  const profile = new Profile(traces);
  const ours = async () => {
    const from = await stack.create();
    await dirtySandbox(bench, from);
    const { ms, result } = await timed(() =>
      stack.client.call('group.create', { from, count: MEMBERS }, profile.next()),
    );
    await stack.client.call('group.delete', { id: result.id });
    await stack.deleteAll();
    return ms;
  };
  const row = await compare(Math.min(rounds, MAX_GROUP_ROUNDS), ours, () =>
    bareFork(floor, MEMBERS),
  );
  return { ...row, notes: [...row.notes, profile.describe(['vm-host.snapshot', ...START_STEPS])] };
}
