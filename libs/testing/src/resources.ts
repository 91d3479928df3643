import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Processes come and go while they are being read. */
function readOrEmpty(path: string): string {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return '';
  }
}

function liveProcesses() {
  return readdirSync('/proc').flatMap((entry) => {
    const stat = /^(\d+) \((.*)\) ([^Z]) (\d+)/s.exec(
      /^\d+$/.test(entry) ? readOrEmpty(`/proc/${entry}/stat`) : '',
    );
    return stat ? [{ pid: Number(stat[1]), name: stat[2] ?? '', parent: Number(stat[4]) }] : [];
  });
}

/** Every live descendant of a process. */
export function processTree(root: number, all = liveProcesses()): { pid: number; name: string }[] {
  return all
    .filter(({ parent }) => parent === root)
    .flatMap((child) => [child, ...processTree(child.pid, all)]);
}

/** vm-host's descendants, and those of its predecessors: they lead a jail, or name its folder. */
function nodeProcesses(nodeDir: string, vmHostPid: number, jails: string[]) {
  const all = liveProcesses();
  const leaders = jails.map((id) =>
    Number.parseInt(readOrEmpty(join(nodeDir, 'run/jails', id, 'process')).split('\n')[1] ?? ''),
  );
  const roots = all.filter(
    ({ pid }) =>
      pid === vmHostPid ||
      leaders.includes(pid) ||
      readOrEmpty(`/proc/${pid}/cmdline`).includes(`${nodeDir}/run`),
  );
  return [...new Set(roots.flatMap((root) => [root, ...processTree(root.pid, all)]))];
}

export interface NodeResources {
  vmmPids: number[];
  blockdPids: number[];
  wardenPids: number[];
  jails: string[];
  cgroups: string[];
  /** Mount points under the node's folder. */
  mounts: string[];
  layerFiles: string[];
  snapshots: string[];
}

/** What one node holds, seen from outside: the things that a fault could leak. */
export function nodeResources(nodeDir: string, vmHostPid: number): NodeResources {
  const list = (dir: string) => readdirSync(join(nodeDir, dir)).sort();
  const jails = list('run/jails');
  const tree = nodeProcesses(nodeDir, vmHostPid, jails);
  const pidsOf = (pattern: RegExp) =>
    tree.filter(({ name }) => pattern.test(name)).map(({ pid }) => pid);
  return {
    vmmPids: pidsOf(/^(qemu|firecracker)/),
    blockdPids: pidsOf(/^blockd/),
    wardenPids: pidsOf(/^offshoot-warden/),
    jails,
    cgroups: jails.flatMap((id) =>
      readOrEmpty(join(nodeDir, 'run/jails', id, 'cgroups'))
        .split('\n')
        .filter(Boolean),
    ),
    mounts: readOrEmpty('/proc/self/mounts')
      .split('\n')
      .map((line) => line.split(' ')[1] ?? '')
      .filter((point) => point.startsWith(`${nodeDir}/`)),
    layerFiles: list('layers'),
    snapshots: list('snapshots'),
  };
}
