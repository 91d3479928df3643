import { execFile } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { loadAssets } from '@offshoot/assets';
import { Blockd } from '@offshoot/block-client';
import { compare, median, quiet, type Bench, type Row } from '../measure';
import { blockdChain, DISK_BYTES, qcow2Chain, type Chain } from './chains';

const DEPTH = 16;
const MAX_ROUNDS = 9;

interface Job {
  rw: 'read' | 'write' | 'randread' | 'randwrite';
  bs: string;
  io_size: string | number;
  randseed?: number;
}

/** One request at a time, past the page cache. Writes end with a sync, which is timed too. */
async function fioMs(filename: string, job: Job): Promise<number> {
  const options = { name: 'job', filename, size: DISK_BYTES, direct: 1, end_fsync: 1, ...job };
  const words = Object.entries(options).map(([name, value]) => `--${name}=${value}`);
  const { stdout } = await promisify(execFile)('fio', ['--output-format=json', ...words]);
  const [result] = (JSON.parse(stdout) as { jobs: { job_runtime: number }[] }).jobs;
  if (!result) throw new Error(`fio gave ${stdout}`);
  return result.job_runtime;
}

/** The lowest layer is full, and each of the others changes a sixteenth of the disk, here and there. */
async function fill(chain: Chain): Promise<void> {
  await chain((path) => fioMs(path, { rw: 'write', bs: '1m', io_size: DISK_BYTES }), true);
  for (let randseed = 1; randseed < DEPTH; randseed++) {
    const job = { rw: 'randwrite', bs: '64k', io_size: DISK_BYTES / DEPTH, randseed } as const;
    await chain((path) => fioMs(path, job), true);
  }
}

async function run({ stack, node, rounds, onEnd }: Bench, jobs: [Job, Job]): Promise<Row> {
  const dir = mkdtempSync(join(stack.home, 'block-'));
  const { frontEnd } = node;
  const blockd = await Blockd.start({ binary: loadAssets().blockd, runDir: dir, frontEnd });
  onEnd(() => blockd.stop().then(() => rmSync(dir, { recursive: true })));
  const sideOf = async (name: string, chain: Chain) => {
    await fill(chain);
    const [reads, writes]: [number[], number[]] = [[], []];
    const round = async (path: string) => {
      await quiet();
      const [readMs, writeMs] = [await fioMs(path, jobs[0]), await fioMs(path, jobs[1])];
      reads.push(readMs);
      writes.push(writeMs);
      return readMs + writeMs;
    };
    const note = () => `${name}: reads ${median(reads)} ms, writes ${median(writes)} ms`;
    return { run: () => chain(round), note };
  };
  const ours = await sideOf('blockd', blockdChain(blockd, dir));
  const theirs = await sideOf('qcow2', qcow2Chain(dir));
  const row = await compare(Math.min(rounds, MAX_ROUNDS), ours.run, theirs.run);
  return { ...row, notes: [ours.note(), theirs.note()] };
}

export const blockRandom = (bench: Bench) =>
  run(bench, [
    { rw: 'randread', bs: '4k', io_size: '32m' },
    { rw: 'randwrite', bs: '4k', io_size: '32m' },
  ]);

export const blockStream = (bench: Bench) =>
  run(bench, [
    { rw: 'read', bs: '1m', io_size: DISK_BYTES },
    { rw: 'write', bs: '1m', io_size: DISK_BYTES },
  ]);
