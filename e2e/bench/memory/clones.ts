import { availableParallelism } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { DEFAULT_SHAPE } from '@offshoot/contracts';
import { TIMEOUT_SCALE } from '@offshoot/testing';
import pLimit from 'p-limit';
import { median, timed, type Bench, type Row } from '../measure';
import { dirtySandbox } from '../starts';
import { startGauge } from './gauge';

const [IDLE_CLONES, WORKING_CLONES, FORK_MOST] = [200, 50, 100];
const IDLE_MS = 10_000 * TIMEOUT_SCALE;
const SETTLE_MS = 30_000;
const CYCLES = 3;
const REREADS = 5;

const ALLOCATE = 'dd if=/dev/zero of=/dev/null bs=200M count=1 status=none';
/** The largest files first, until they make 100 MiB. */
const LIST = `find /usr -type f -readable -printf '%s %p\\n' | sort -rn |
  awk 'total < 100 * 2^20 { total += $1; print $2 } END { if (total < 100 * 2^20) exit 1 }'`;

type Work = (id: string) => Promise<unknown>;

/** Forks a paused sandbox that has run Python, has each clone `work`, and measures after `waitMs`. */
async function measure(bench: Bench, count: number, waitMs: number, work?: Work) {
  const { stack } = bench;
  const id = await stack.create({ timeoutMs: null });
  await stack.sh(id, 'python3 -c pass');
  await stack.client.call('sandbox.pause', { id });
  await sleep(IDLE_MS);
  const read = await startGauge(bench);

  const ids: string[] = [];
  while (ids.length < count) {
    const more = Math.min(FORK_MOST, count - ids.length);
    const { sandboxes } = await stack.client.call('sandbox.fork', { id, count: more });
    ids.push(...sandboxes.map((each) => each.id));
  }
  if (work) await pLimit(availableParallelism()).map(ids, work);
  await sleep(waitMs);
  const { value, notes } = read(count);
  const row = { value, baseline: DEFAULT_SHAPE.memoryMib, unit: 'MiB', notes };
  return { ids, row, again: () => read(count).value };
}

export const cloneMemory = async (bench: Bench): Promise<Row> =>
  (await measure(bench, IDLE_CLONES, IDLE_MS)).row;

export async function divergedMemory(bench: Bench): Promise<Row> {
  const { stack } = bench;
  const files = await stack.sh(await stack.create(), LIST);
  await stack.deleteAll();
  const read = (id: string) => stack.sh(id, 'xargs cat >/dev/null', { stdin: files });
  const { ids, row } = await measure(bench, WORKING_CLONES, SETTLE_MS, async (id) => {
    await stack.sh(id, ALLOCATE);
    await read(id);
  });
  const [again, cached]: [number[], number[]] = [[], []];
  for (const id of ids.slice(0, REREADS)) {
    for (const times of [again, cached]) times.push((await timed(() => read(id))).ms);
  }
  const [againMs, cachedMs] = [again, cached].map((times) => median(times).toFixed(0));
  const note = `rereading the files takes ${againMs} ms, and ${cachedMs} ms once the guest has them cached`;
  return { ...row, notes: [...row.notes, note] };
}

export async function resumedMemory(bench: Bench): Promise<Row> {
  const { stack } = bench;
  const { ids, row, again } = await measure(bench, WORKING_CLONES, SETTLE_MS, async (id) => {
    for (let cycle = 0; cycle < CYCLES; cycle++) {
      await stack.sh(id, `python3 -c 'import os; open("work", "ab").write(os.urandom(1 << 20))'`);
      await dirtySandbox(bench, id);
      await stack.client.call('sandbox.pause', { id });
      await stack.client.call('sandbox.resume', { id });
    }
  });
  await pLimit(availableParallelism()).map(ids, (id) => stack.sh(id, 'python3 -c pass'));
  const note = `once each has run Python again: ${again().toFixed(1)} MiB`;
  return { ...row, notes: [...row.notes, note] };
}
