import type { Cluster } from './cluster/cluster';
import type { Node } from './cluster/node';
import { allProcesses, isVmm, type ProcessInfo } from './cluster/processes';
import { textOf } from './cluster/shell';
import type { Journal } from './journal';
import { doubleRuns, type Guest } from './model/guests';

const LOOK_EVERY_MS = 200;

/** Watches the VMM processes of all nodes, and asks no service anything. */
export class Watch {
  /** For each sandbox, when each node was last seen with a VMM of it. */
  private readonly sightings = new Map<string, Map<string, number>>();
  /** By process. A VMM stays known if its node forgets it. */
  private readonly tenants = new Map<string, string>();
  private readonly timer: NodeJS.Timeout;

  constructor(
    private readonly cluster: Cluster,
    journal: Journal,
  ) {
    this.timer = setInterval(() => {
      for (const node of cluster.nodes) node.noteCgroups();
      for (const violation of doubleRuns(() => this.guests())) journal.fail(violation);
      journal.count('checks', 'looks at the VMMs');
    }, LOOK_EVERY_MS);
  }

  guests(): Guest[] {
    const all = allProcesses();
    const guests = this.cluster.nodes.flatMap((node) =>
      node.processes(all).flatMap((vmm) => {
        const sandboxId = isVmm(vmm) && this.tenantOf(node, vmm);
        return sandboxId
          ? [{ pid: vmm.pid, nodeId: node.id, sandboxId, frozen: vmm.state === 'T' || vmm.isDying }]
          : [];
      }),
    );
    for (const { sandboxId, nodeId } of guests) {
      const seen = this.sightings.get(sandboxId) ?? new Map<string, number>();
      this.sightings.set(sandboxId, seen.set(nodeId, Date.now()));
    }
    return guests;
  }

  hosts(sandboxId: string, sinceMs: number): string[] {
    const seen = [...(this.sightings.get(sandboxId) ?? [])];
    return seen.filter(([, atMs]) => atMs >= sinceMs).map(([nodeId]) => nodeId);
  }

  stop(): void {
    clearInterval(this.timer);
  }

  private tenantOf(node: Node, { pid, startTime }: ProcessInfo): string | undefined {
    const key = `${pid} ${startTime}`;
    if (!this.tenants.has(key)) {
      const jail = /\/offshoot\/(\w+)$/m.exec(textOf(`/proc/${pid}/cgroup`))?.[1] ?? '';
      const sandboxId = /"sandboxId":"([^"]+)"/.exec(
        textOf(node.path('run/jails', jail, 'tenant')),
      )?.[1];
      if (sandboxId) this.tenants.set(key, sandboxId);
    }
    return this.tenants.get(key);
  }
}
