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

/** Every live descendant of a process. */
export function processTree(root: number): { pid: number; name: string }[] {
  const all = readdirSync('/proc').flatMap((entry) => {
    const stat = /^(\d+) \((.*)\) ([^Z]) (\d+)/s.exec(
      /^\d+$/.test(entry) ? readOrEmpty(`/proc/${entry}/stat`) : '',
    );
    return stat ? [{ pid: Number(stat[1]), name: stat[2] ?? '', parent: Number(stat[4]) }] : [];
  });
  const below = (parent: number): typeof all =>
    all.filter((each) => each.parent === parent).flatMap((child) => [child, ...below(child.pid)]);
  return below(root);
}

export interface NodeResources {
  vmmPids: number[];
  blockdPids: number[];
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
  const tree = processTree(vmHostPid);
  const pidsOf = (pattern: RegExp) =>
    tree.filter(({ name }) => pattern.test(name)).map(({ pid }) => pid);
  const jails = list('run/jails');
  return {
    vmmPids: pidsOf(/^(qemu|firecracker)/),
    blockdPids: pidsOf(/^blockd/),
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
