import { availableParallelism } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { Offshoot } from '@offshoot/sdk';
import { TIMEOUT_SCALE } from '@offshoot/testing';
import pLimit from 'p-limit';
import { startDocker } from '../docker';
import { prepareInterpreter, runCell, TEMPLATE } from '../interpreter-warm';
import { quiet, type Bench, type Row } from '../measure';
import { machineMib, startGauge } from './gauge';

const COUNT = 50;
const SETTLE_MS = 10_000 * TIMEOUT_SCALE;
/** The service reads a sandbox's variables from this file. Its start command returns once it is ready. */
const START = 'mkdir /dev/.offshoot && echo {} >/dev/.offshoot/env.json && start-interpreter';

/** Each container runs the template's own start command. */
export async function versusContainers(bench: Bench): Promise<Row> {
  const { stack, floor, onEnd } = bench;
  const each = <T>(work: (index: number) => Promise<T>) =>
    pLimit(availableParallelism()).map(Array.from({ length: COUNT }).keys(), work);
  const settle = () => sleep(SETTLE_MS).then(quiet);
  await prepareInterpreter(stack);
  const sample = await stack.create({ template: TEMPLATE });
  const { snapshotId } = await stack.client.call('sandbox.pause', { id: sample });
  const docker = await startDocker(onEnd);
  const image = await docker.imageOf(await floor.flatten(snapshotId ?? ''));
  await stack.deleteAll();

  await settle();
  const read = await startGauge(bench);
  const offshoot = Offshoot.from(stack.client);
  const sandboxes = await each(() =>
    offshoot.sandbox.create({ template: TEMPLATE, timeoutMs: null }),
  );
  await settle();
  const { value, notes } = read(COUNT);
  await pLimit(availableParallelism()).map(sandboxes, (sandbox) => runCell(sandbox));
  await settle();
  const used = `once each has run a cell: ${read(COUNT).value.toFixed(1)} MiB`;
  await stack.deleteAll();

  await settle();
  const before = machineMib();
  const ids = await each(async () => {
    const id = await docker.run('run', '--detach', '--init', image, 'sleep', 'infinity');
    await docker.run('exec', '--user=root', id, 'sh', '-c', START);
    return id;
  });
  await settle();
  const baseline = (machineMib() - before) / COUNT;
  await docker.run('rm', '--force', ...ids);
  return { value, baseline, unit: 'MiB', notes: [...notes, used] };
}
