import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import { nodeResources, waitFor, type Stack } from '@offshoot/testing';

export const nodeDirOf = (stack: Stack, nodeId = 'node-1') => join(stack.home, 'nodes', nodeId);

/** What the stack's first node holds. */
export const resourcesOf = async (stack: Stack) =>
  nodeResources(nodeDirOf(stack), (await stack.ready('vm-host-1')).pid);

/** The kernel's letter for it: T if it is stopped, and Z if it has ended. */
export function stateOf(pid: number): string {
  try {
    return /.*\) (.)/s.exec(readFileSync(`/proc/${pid}/stat`, 'utf8'))?.[1] ?? 'Z';
  } catch {
    return 'Z';
  }
}

export const isAlive = (pid: number) => stateOf(pid) !== 'Z';

/** The process of a sandbox's VMM, by default on the first node. */
export function vmmOf(stack: Stack, sandboxId: string, nodeId?: string): number {
  const jails = join(nodeDirOf(stack, nodeId), 'run/jails');
  const tenant = readdirSync(jails)
    .map((jail) => join(jails, jail, 'tenant'))
    .filter((path) => existsSync(path))
    .map((path) => JSON.parse(readFileSync(path, 'utf8')) as { sandboxId: string; pid: number })
    .find((each) => each.sandboxId === sandboxId);
  if (!tenant) throw new Error(`${sandboxId} has no VMM`);
  return tenant.pid;
}

/** Deletes every sandbox, and waits until the first node holds nothing but its cache and its pool. */
export async function expectAtRest(stack: Stack, pooled = 0): Promise<void> {
  await waitFor(() => stack.deleteAll());
  await waitFor(async () => {
    const { cgroups, mounts, ...held } = await resourcesOf(stack);
    expect(held).toEqual({
      vmmPids: Array(pooled).fill(expect.any(Number)),
      jails: Array(pooled).fill(expect.any(String)),
      blockdPids: [expect.any(Number)],
      wardenPids: [expect.any(Number)],
      snapshots: [],
      layerFiles: [],
    });
    expect(mounts.length).toBeLessThanOrEqual(1);
    expect(cgroups.filter((dir) => !existsSync(dir))).toEqual([]);
  });
}
