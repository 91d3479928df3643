import { startDocker } from './docker';
import { compare, timed, type Bench, type Row } from './measure';
import { Profile } from './profile';
import { bareRestores } from './starts';

const COMMAND = ['bash', '-c', 'true'];
/** The pool holds no guest of a template until it has been asked for twice. */
const MAX_MISSES = 5;

/** Repeats `attempt` until it has found a warm guest. `profile` reports the misses. */
async function untilHit(profile: Profile, attempt: () => Promise<number>): Promise<number> {
  for (let misses = 0; misses < MAX_MISSES; misses++) {
    const ms = await attempt();
    if ((await profile.latestStage()) === 'warm') return ms;
  }
  throw new Error(`the warm pool had no guest for ${MAX_MISSES} creates in a row`);
}

export async function createPooled({ stack, floor, traces, rounds }: Bench): Promise<Row> {
  const profile = new Profile(traces);
  const snapshot = await floor.flatten();
  const floorSide = bareRestores(floor, true);
  const ours = async () => {
    const { ms } = await timed(() =>
      stack.client.call('sandbox.create', { template: 'base' }, profile.next()),
    );
    await stack.deleteAll();
    return ms;
  };
  const row = await compare(
    rounds,
    () => untilHit(profile, ours),
    () => floorSide.run(snapshot),
  );
  floor.remove(snapshot.memory);
  const steps = ['scheduler.sandbox.create', 'vm-host.start', 'take warm guest'];
  const parts = profile.parts(row.value, 'sandbox.create', 'take warm guest');
  return {
    ...row,
    notes: [...(await profile.pool()), profile.describe(steps)],
    bars: [{ name: 'create-pooled', parts }],
  };
}

export async function firstCommand({ stack, floor, traces, rounds, onEnd }: Bench): Promise<Row> {
  const { client } = stack;
  const profile = new Profile(traces);
  const docker = await startDocker(onEnd);
  const image = await docker.imageOf(await floor.flatten());
  const ours = async () => {
    const { ms, result } = await timed(async () => {
      const { id } = await client.call('sandbox.create', { template: 'base' }, profile.next());
      const ran = await client.call('sandbox.exec', { id, argv: COMMAND });
      await client.call('sandbox.delete', { id });
      return ran;
    });
    if (result.exitCode !== 0) throw new Error(`the command gave ${JSON.stringify(result)}`);
    return ms;
  };
  const container = async () =>
    (await timed(() => docker.run('run', '--rm', image, ...COMMAND))).ms;
  const row = await compare(rounds, () => untilHit(profile, ours), container);
  return { ...row, notes: await profile.pool() };
}
