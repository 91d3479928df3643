import { readFileSync } from 'node:fs';
import { cpus } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { NodeStatus } from '@offshoot/contracts';
import { waitFor, type Stack, type TraceCollector } from '@offshoot/testing';
import type { Bar } from './chart';
import type { Floor } from './floor/floor';

const QUIET_WINDOW_MS = 150;
export const isEmulatedHost = cpus()[0]?.model.startsWith('QEMU TCG') ?? false;
/** An emulated host is never idle while it runs a guest. */
const QUIET_TRIES = isEmulatedHost ? 30 : 400;

export interface Bench {
  stack: Stack;
  node: NodeStatus;
  floor: Floor;
  traces: TraceCollector;
  nodeDir: string;
  rounds: number;
  /** Takes what must be closed when the row ends, however it does. */
  onEnd: (close: () => Promise<void> | void) => void;
}

export interface Row {
  value: number;
  baseline: number;
  unit: string;
  /** Lines to print under the row. */
  notes: string[];
  /** Those of the value, and those of the baseline. */
  samples?: [number[], number[]];
  bars?: Bar[];
}

function cpuTicks(): { busy: number; all: number } {
  const ticks = (/^cpu +(.*)/.exec(readFileSync('/proc/stat', 'utf8'))?.[1] ?? '')
    .split(' ')
    .map(Number);
  const all = ticks.slice(0, 7).reduce((sum, each) => sum + each, 0);
  return { all, busy: all - (ticks[3] ?? 0) };
}

/** Waits, for a while, until the machine is idle: the pool has refilled, and clean-up is over. */
export async function quiet(): Promise<void> {
  // Two in a row, since a pool waits a little before it refills.
  for (let tries = 0, inRow = 0; tries < QUIET_TRIES && inRow < 2; tries++) {
    const before = cpuTicks();
    await sleep(QUIET_WINDOW_MS);
    const after = cpuTicks();
    inRow = after.busy - before.busy <= 0.15 * (after.all - before.all) ? inRow + 1 : 0;
  }
}

/** Waits until the object store has all that the nodes have made. */
export const uploaded = ({ stack }: Pick<Bench, 'stack'>) =>
  waitFor(async () => {
    const { nodes } = await stack.client.call('node.list', {});
    return nodes.every(({ pendingUploads }) => pendingUploads === 0);
  });

/** Times `work` on an idle machine. */
export async function timed<T>(work: () => Promise<T>): Promise<{ ms: number; result: T }> {
  await quiet();
  const start = performance.now();
  const result = await work();
  return { ms: performance.now() - start, result };
}

export function median(samples: number[]): number {
  const sorted = [...samples].sort((a, b) => a - b);
  const at = (index: number) => sorted[index] ?? Number.NaN;
  return (at(Math.floor((sorted.length - 1) / 2)) + at(Math.floor(sorted.length / 2))) / 2;
}

/** By nearest rank, so of up to 100 samples it is the largest. */
export const p99 = (samples: number[]): number =>
  samples.toSorted((a, b) => a - b)[Math.ceil(0.99 * samples.length) - 1] ?? Number.NaN;

/** Runs the two sides in turn, after one round that warms both and is not counted, unless `cold`. */
export async function compare(
  rounds: number,
  ours: () => Promise<number>,
  baseline: () => Promise<number>,
  { cold = false } = {},
): Promise<Row> {
  const samples: [number[], number[]] = [[], []];
  for (let round = cold ? 1 : 0; round <= rounds; round++) {
    const pair = [await ours(), await baseline()] as const;
    if (round > 0) for (const side of [0, 1] as const) samples[side].push(pair[side]);
  }
  return {
    value: median(samples[0]),
    baseline: median(samples[1]),
    unit: 'ms',
    notes: [],
    samples,
  };
}
