import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { nodeResources } from '@offshoot/testing';
import { median, quiet, type Bench } from '../measure';

/** All that the machine holds beside file pages: every process's own memory, and the kernel's. */
export const PRIVATE = [
  'AnonPages',
  'Shmem',
  'PageTables',
  'SecPageTables',
  'KernelStack',
  'Slab',
  'Percpu',
];

export function mibOf(file: string, fields: string[]): number {
  const text = readFileSync(file, 'utf8');
  const kib = (field: string) =>
    Number(new RegExp(`^${field}:\\s+(\\d+)`, 'm').exec(text)?.[1] ?? 0);
  return sum(fields.map(kib)) / 1024;
}

/** With the cache of block devices, which a drive on ublk has. */
export const machineMib = () => mibOf('/proc/meminfo', [...PRIVATE, 'Buffers']);

const GUEST_MEMORY = / (\/blocks\/\w+|\/memory)$/m;

const sum = (amounts: number[]) => amounts.reduce((total, each) => total + each, 0);

function cachedMib(files: string[]): number {
  const count = 'xargs --no-run-if-empty -d "\\n" fincore --bytes --noheadings --raw --output RES';
  const lines = execFileSync('sh', ['-c', count], { input: files.join('\n'), encoding: 'utf8' });
  return sum(lines.split('\n').map(Number)) / 2 ** 20;
}

/** Each file that is a guest's memory, once, by a path that works from outside a jail. */
function memoryFiles(vmmPids: number[]): string[] {
  const files = vmmPids.flatMap((pid) => {
    const path = GUEST_MEMORY.exec(readFileSync(`/proc/${pid}/maps`, 'utf8'))?.[1];
    return path ? [`/proc/${pid}/root${path}`] : [];
  });
  if (files.length === 0) throw new Error('no VMM maps a memory file');
  const identify = (path: string) => `${statSync(path).dev} ${statSync(path).ino}`;
  return [...new Map(files.map((path) => [identify(path), path])).values()];
}

/** What a VMM holds alone beside its guest's memory. An emulator's is mostly translated code. */
function ownMib(pid: number): number {
  const mappings = readFileSync(`/proc/${pid}/smaps`, 'utf8').split(/^(?=[0-9a-f]+-)/m);
  const own = mappings.filter((text) => !GUEST_MEMORY.test(text));
  return sum(own.map((text) => Number(/^Anonymous:\s+(\d+)/m.exec(text)?.[1] ?? 0))) / 1024;
}

/**
 * Notes what the machine holds. What it returns gives, for each of `count` guests, what has been added
 * since, plus all of blockd and of the page cache that serves them.
 */
export async function startGauge({ stack, nodeDir }: Bench) {
  const { pid } = await stack.ready('vm-host-1');
  await quiet();
  const { blockdPids } = nodeResources(nodeDir, pid);
  const blockdMib = sum(blockdPids.map((each) => mibOf(`/proc/${each}/status`, ['VmRSS'])));
  const before = machineMib();

  return (count: number): { value: number; notes: string[] } => {
    const added = machineMib() - before;
    const { vmmPids, layerFiles } = nodeResources(nodeDir, pid);
    const chunkFiles = readdirSync(join(nodeDir, 'cache'), { recursive: true, encoding: 'utf8' })
      .filter((name) => /\/[0-9a-f]{64}\/\d+$/.test(name))
      .map((name) => join(nodeDir, 'cache', name));
    const parts = {
      'processes and kernel': added,
      'blockd before': blockdMib,
      'cached guest pages': cachedMib(memoryFiles(vmmPids)),
      'cached layer files': cachedMib([
        ...layerFiles.map((name) => join(nodeDir, 'layers', name)),
        ...chunkFiles,
      ]),
    };
    const each = Object.entries(parts).map(([name, mib]) => `${name} ${(mib / count).toFixed(1)}`);
    const note = `for each of ${count}: ${each.join(', ')} MiB`;
    const own = `the median VMM holds ${median(vmmPids.map(ownMib)).toFixed(1)} MiB beside its guest's memory`;
    return { value: sum(Object.values(parts)) / count, notes: [note, own] };
  };
}
