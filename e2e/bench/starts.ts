import { randomBytes } from 'node:crypto';
import { MAX_CHUNK_BYTES } from '@offshoot/contracts';
import { hello } from './floor/bare-vm';
import type { Floor, PlainSnapshot } from './floor/floor';
import { compare, median, p99, timed, type Bench, type Row } from './measure';
import { Profile } from './profile';

const START_STEPS = ['expose layers', 'take VMM', 'restore guest', 'guest hello', 'record running'];
const CHILDREN = 8;
const MEMBERS = 32;
const BURST = 50;
const MAX_CROWD_ROUNDS = 9;
/** What a guest writes to its memory before it is captured. */
const DIRTY_CHUNKS = 8;
const DIRTY_PATH = '/dev/shm/dirty';

/** The floor's side of a row. It keeps how long the VMM took of each restore. */
export function bareRestores(floor: Floor, asClone: boolean) {
  const loadsMs: number[] = [];
  async function run(snapshot: PlainSnapshot): Promise<number> {
    const vm = await floor.spawn(snapshot);
    const restore = async () => {
      const startMs = performance.now();
      await vm.restore(snapshot.deviceState);
      loadsMs.push(performance.now() - startMs);
      await hello(vm, asClone);
    };
    return (await timed(restore).finally(() => vm.end())).ms;
  }
  const parts = (totalMs: number) => ({ vmm: median(loadsMs), guest: totalMs - median(loadsMs) });
  return { run, parts };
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
  const floorSide = bareRestores(floor, true);
  const row = await compare(rounds, ours, () => floorSide.run(snapshot));
  floor.remove(snapshot.memory);
  return {
    ...row,
    bars: [
      { name: 'floor of create', parts: floorSide.parts(row.baseline) },
      { name: 'create', parts: profile.parts(row.value, 'sandbox.create') },
    ],
    notes: [
      ...(await profile.pool()),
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
  const floorSide = bareRestores(floor, false);
  const baseline = () => floorSide.run(snapshot).finally(() => floor.remove(snapshot.memory));
  const row = await compare(rounds, ours, baseline);
  const pause = pauses.describe(['gateway.sandbox.pause', 'guest stall', 'keep snapshot']);
  return {
    ...row,
    bars: [
      { name: 'floor of resume', parts: floorSide.parts(row.baseline) },
      { name: 'resume', parts: profile.parts(row.value, 'sandbox.resume') },
    ],
    notes: [
      ...(await profile.pool()),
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
    notes: [
      ...(await profile.pool()),
      profile.describe(['vm-host.fork-point', 'guest stall', ...START_STEPS]),
    ],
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
  const row = await compare(Math.min(rounds, MAX_CROWD_ROUNDS), ours, () =>
    bareFork(floor, MEMBERS),
  );
  return {
    ...row,
    notes: [...(await profile.pool()), profile.describe(['vm-host.snapshot', ...START_STEPS])],
  };
}

/** The p99 of starts that all begin at one moment. */
async function p99Of(starts: (() => Promise<unknown>)[]): Promise<number> {
  const { result } = await timed(() => {
    const beganMs = performance.now();
    return Promise.all(starts.map((start) => start().then(() => performance.now() - beganMs)));
  });
  return p99(result);
}

export async function burst({ stack, floor, traces, rounds }: Bench): Promise<Row> {
  const profile = new Profile(traces);
  const snapshot = await floor.flatten();
  const times = <T>(make: () => T) => Array.from({ length: BURST }, make);
  const start = () => stack.client.call('sandbox.create', { template: 'base' }, profile.next());
  const ours = () => p99Of(times(() => start)).finally(() => stack.deleteAll());
  const baseline = async () => {
    const vms = await Promise.all(times(() => floor.spawn(snapshot)));
    const starts = vms.map(
      (vm) => () => vm.restore(snapshot.deviceState).then(() => hello(vm, true)),
    );
    return p99Of(starts).finally(() => Promise.all(vms.map((vm) => vm.end())));
  };
  const row = await compare(Math.min(rounds, MAX_CROWD_ROUNDS), ours, baseline);
  floor.remove(snapshot.memory);
  return { ...row, notes: await profile.pool() };
}
