import { setTimeout as sleep } from 'node:timers/promises';
import { TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import pLimit from 'p-limit';
import { compare, quiet, timed, uploaded, type Bench, type Row } from './measure';
import { mibOf, PRIVATE } from './memory/gauge';

const PARKED = 1000;
const BATCH = 50;
const SETTLE_MS = 10_000 * TIMEOUT_SCALE;
const UNRECLAIMABLE = PRIVATE.map((field) => (field === 'Slab' ? 'SUnreclaim' : field));

async function park({ stack }: Bench, id: string): Promise<void> {
  await stack.client.call('sandbox.update', { id, idleMs: 1000 });
  await waitFor(async () => (await stack.client.call('sandbox.get', { id })).state === 'paused');
}

/** Each round takes a new sandbox that has run one command. */
export function wake(bench: Bench): Promise<Row> {
  const { stack, rounds } = bench;
  const side = (isParked: boolean) => async () => {
    const id = await stack.create();
    await stack.sh(id, 'true');
    await (isParked ? park(bench, id) : stack.client.call('sandbox.pause', { id }));
    await uploaded(bench);
    const { ms } = await timed(async () => {
      if (!isParked) await stack.client.call('sandbox.resume', { id });
      await stack.client.call('sandbox.exec', { id, argv: ['true'] });
    });
    await stack.deleteAll();
    return ms;
  };
  return compare(rounds, side(true), side(false));
}

/** What sandboxes that have each run one command add to the machine: the first 50 running, and all parked. */
export async function parkedMemory(bench: Bench): Promise<Row> {
  const { stack } = bench;
  const measure = async () => {
    await uploaded(bench);
    await sleep(SETTLE_MS);
    await quiet();
    return mibOf('/proc/meminfo', UNRECLAIMABLE);
  };
  const startBatch = () =>
    pLimit(8).map(Array.from({ length: BATCH }), async () => {
      const id = await stack.create({ timeoutMs: null });
      await stack.client.call('sandbox.exec', { id, argv: ['true'] });
      return id;
    });
  const before = await measure();
  let ids = await startBatch();
  const running = (await measure()) - before;
  for (let started = BATCH; ; started += BATCH, ids = await startBatch()) {
    await Promise.all(ids.map((id) => park(bench, id)));
    if (started >= PARKED) break;
  }
  const parked = (await measure()) - before;
  return {
    value: (1024 * parked) / PARKED,
    baseline: (1024 * running) / BATCH,
    unit: 'KiB',
    notes: [
      `${PARKED} parked add ${parked.toFixed(0)} MiB, and ${BATCH} running ${running.toFixed(0)} MiB`,
    ],
  };
}
