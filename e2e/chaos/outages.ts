import { setTimeout as sleep } from 'node:timers/promises';
import { SERVERS, type Cluster } from './cluster/cluster';
import { SandboxModel } from './model/sandbox-model';
import { Violation } from './model/violation';
import type { Random } from './random';
import type { Watch } from './watch';
import { TICK_MS } from './workload/guest';
import { Subject, type Surroundings } from './workload/subject';
import { SHAPE } from './workload/workload';

const OUTAGE_MS = 60_000;
/** A busy machine delays a tick. A fence would hold a guest for much longer. */
const MAX_GAP_MS = 10_000;
const LOOK_EVERY_MS = 200;

/**
 * NATS, Redis and S3 go away for a minute each, under the default lease. The model is told of no
 * fault, so it excuses nothing.
 */
export async function outages(
  cluster: Cluster,
  watch: Watch,
  around: Surroundings,
  random: Random,
) {
  const { api, context, journal } = around;
  async function create(name: string): Promise<Subject> {
    const atMs = Date.now();
    const record = await api.call('sandbox.create', { template: 'base', ...SHAPE });
    const subject = new Subject(
      around,
      new SandboxModel(context, record, { atMs }),
      random.split(name),
    );
    await subject.write();
    await subject.verify();
    return subject;
  }
  const [counting, resting] = [await create('counting'), await create('resting')];
  const isAwake = () =>
    watch.guests().some((each) => each.sandboxId === counting.id && !each.frozen);

  for (const name of SERVERS) {
    const [server] = cluster.replicas(name);
    await Promise.all([counting.write(), resting.write()]);
    // Under an outage of S3, a pause still works. The others find one that is not yet stored.
    const pause = () =>
      resting.persist('it cannot be paused', () => resting.capture('sandbox.pause', false));
    if (name !== 's3') await pause();
    await counting.forgetGaps();
    await counting.readCounter();
    const before = counting.model.counter;
    await server?.stop('SIGKILL');
    const endMs = Date.now() + OUTAGE_MS;
    if (name === 's3') await pause();
    for (; Date.now() < endMs; await sleep(LOOK_EVERY_MS)) {
      if (!isAwake())
        journal.fail(new Violation('guest-stopped', `it froze while ${name} was away`));
    }
    await server?.start();
    await Promise.all([counting.verify(), resting.verify()]);
    const { count = 0, longestGapMs = Infinity } = (await counting.readCounter()) ?? {};
    const seen = `${count - before} ticks of ${TICK_MS} ms, at most ${longestGapMs} ms apart`;
    if (longestGapMs > MAX_GAP_MS) throw new Violation('guest-stopped', `without ${name}: ${seen}`);
    journal.count('faults', `${name} away for a minute`);
    journal.say(`${name} was away for a minute: ${seen}`);
  }
  await resting.persist('it cannot be stored', () => resting.capture('sandbox.pause', true));
  for (const { id } of [counting, resting]) await api.call('sandbox.delete', { id });
  return [counting.id, resting.id];
}
