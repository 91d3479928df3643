import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { nodeResources, TIMEOUT_SCALE } from '@offshoot/testing';
import { quiet, type Bench, type Row } from './measure';

const CLONES = 50;
const IDLE_MS = 10_000 * TIMEOUT_SCALE;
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
  return fields.reduce((sum, field) => sum + kib(field), 0) / 1024;
}

function cachedMib(files: string[]): number {
  const lines = execFileSync('fincore', [
    '--bytes',
    '--noheadings',
    '--raw',
    '--output',
    'RES',
    ...files,
  ]);
  return (
    String(lines)
      .trim()
      .split('\n')
      .reduce((sum, bytes) => sum + Number(bytes), 0) /
    2 ** 20
  );
}

/** The file that a VMM maps as its guest's memory, by a path that works from outside its jail. */
function memoryFile(pid: number): string[] {
  const path = / (\/blocks\/\w+|\/memory)$/m.exec(readFileSync(`/proc/${pid}/maps`, 'utf8'))?.[1];
  return path ? [`/proc/${pid}/root${path}`] : [];
}

/** What 50 clones add to the machine, plus all of blockd and of the page cache that serves them. */
export async function cloneMemory({ stack, nodeDir }: Bench): Promise<Row> {
  const { pid } = await stack.ready('vm-host-1');
  const parent = await stack.client.call('sandbox.create', { template: 'base' });
  await stack.sh(parent.id, 'python3 -c pass');
  await stack.client.call('sandbox.pause', { id: parent.id });
  await sleep(IDLE_MS);
  const blockdMib = nodeResources(nodeDir, pid).blockdPids.reduce(
    (sum, each) => sum + mibOf(`/proc/${each}/status`, ['VmRSS']),
    0,
  );
  const before = mibOf('/proc/meminfo', PRIVATE);

  await stack.client.call('sandbox.fork', { id: parent.id, count: CLONES });
  await sleep(IDLE_MS);
  await quiet();
  const { vmmPids, layerFiles } = nodeResources(nodeDir, pid);
  const shared = vmmPids.flatMap(memoryFile).slice(-1);
  if (shared.length === 0) throw new Error('no VMM maps a memory file');
  const chunkFiles = readdirSync(join(nodeDir, 'cache'), { recursive: true, encoding: 'utf8' })
    .filter((name) => /\/[0-9a-f]{64}\/\d+$/.test(name))
    .map((name) => join(nodeDir, 'cache', name));
  const parts = {
    'processes and kernel': mibOf('/proc/meminfo', PRIVATE) - before,
    'blockd before': blockdMib,
    'shared guest pages': cachedMib(shared),
    'cached layer files': cachedMib([
      ...layerFiles.map((name) => join(nodeDir, 'layers', name)),
      ...chunkFiles,
    ]),
  };
  const each = Object.entries(parts).map(([name, mib]) => `${name} ${(mib / CLONES).toFixed(1)}`);
  const value = Object.values(parts).reduce((sum, mib) => sum + mib, 0) / CLONES;
  return {
    value,
    baseline: parent.memoryMib,
    unit: 'MiB',
    notes: [`for each of ${CLONES}: ${each.join(', ')} MiB`],
  };
}
