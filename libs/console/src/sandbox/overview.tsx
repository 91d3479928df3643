import type { Sample } from '@offshoot/contracts';
import { call } from '../shell/api';
import { useLoad } from '../shell/hooks';
import { hrefOf } from '../shell/route';
import { dollars, duration, labelsOf, mib, moment, shown, size } from '../shell/text';
import { BarChart } from '../widgets/bar-chart';
import { Facts } from '../widgets/notices';
import type { TabProps } from './page';

const EVERY_MS = 5000;
const SAMPLES_SHOWN = 60;

export function Overview({ sandbox }: TabProps) {
  const { id, parentId, deadline, cause } = sandbox;
  const usage = useLoad(
    (signal) => call('usage.get', { sandboxId: id }, signal),
    [id],
    EVERY_MS,
  ).value;
  const metrics = useLoad(
    (signal) => call('sandbox.metrics', { id }, signal),
    [id],
    EVERY_MS,
  ).value;
  const samples = metrics?.samples.slice(-SAMPLES_SHOWN) ?? [];
  const barsOf = (read: (sample: Sample) => number) =>
    samples.map((it) => ({ label: new Date(it.at).toLocaleTimeString(), value: read(it) }));
  const facts = {
    Cause: cause && shown(cause),
    Node: sandbox.nodeId,
    Size: `${sandbox.vcpus} CPU, ${mib(sandbox.memoryMib)} of memory, ${mib(sandbox.diskMib)} of disk`,
    Created: moment(sandbox.createdAt),
    Timeout: deadline && `${sandbox.onTimeout} at ${moment(deadline)}`,
    'Forked from': parentId && <a href={hrefOf('sandboxes', parentId)}>{parentId}</a>,
    Group: sandbox.group?.id ?? null,
    Labels: shown(labelsOf(sandbox.labels)) || null,
    Volumes:
      shown(sandbox.volumes.map(({ name, path }) => `${name} at ${path}`).join(', ')) || null,
    'Last snapshot':
      sandbox.durability &&
      `on ${sandbox.durability === 'store' ? 'the object store' : 'its node'}`,
    'Running time': usage ? duration(1000 * usage.runningSeconds) : null,
    Cost: usage ? dollars(usage.costUsd) : null,
  };
  return (
    <div class="cards">
      <section class="card" aria-label="Facts">
        <Facts of={facts} />
      </section>
      {samples.length > 0 && (
        <>
          <BarChart title="CPU" bars={barsOf((it) => it.cpuPercent)} format={(it) => `${it}%`} />
          <BarChart title="Host memory" bars={barsOf((it) => it.hostMemoryBytes)} format={size} />
        </>
      )}
    </div>
  );
}
