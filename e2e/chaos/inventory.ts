import { existsSync, readdirSync } from 'node:fs';
import { join, relative } from 'node:path';
import { Redis } from 'ioredis';
import type { Cluster } from './cluster/cluster';
import type { Node } from './cluster/node';
import { isVmm } from './cluster/processes';
import type { Guest } from './model/guests';
import type { Inventory, NodeInventory } from './model/leaks';
import type { Api } from './workload/api';

const READERS: Record<string, (key: string) => [string, ...string[]]> = {
  string: (key) => ['GET', key],
  hash: (key) => ['HGETALL', key],
  set: (key) => ['SMEMBERS', key],
  zset: (key) => ['ZRANGE', key, '0', '-1'],
  list: (key) => ['LRANGE', key, '0', '-1'],
  stream: (key) => ['XRANGE', key, '-', '+'],
};

function filesUnder(root: string, dir: string, skipped: string[]): string[] {
  return readdirSync(dir, { withFileTypes: true }).flatMap((entry) => {
    const path = join(dir, entry.name);
    if (skipped.includes(relative(root, path))) return [];
    return entry.isDirectory() ? filesUnder(root, path, skipped) : [relative(root, path)];
  });
}

function ofNode(node: Node, guests: Guest[]): NodeInventory {
  const processes = node.processes();
  const vmms = processes.filter(isVmm);
  const isWrapper = (pid: number) => vmms.some(({ parent }) => parent === pid);
  return {
    id: node.id,
    daemons: processes
      .filter((each) => !isVmm(each) && !(each.name === 'bwrap' && isWrapper(each.pid)))
      .map(({ name }) => name),
    vmms: vmms.map(({ pid }) => guests.find((guest) => guest.pid === pid)?.sandboxId ?? null),
    jails: node.list('run/jails'),
    cgroups: [...node.cgroups].filter((dir) => existsSync(dir)),
    mounts: node.mounts(),
    files: filesUnder(node.path(), node.path(), ['cache', 'run/jails', 'run/exports']),
  };
}

async function lastingKeys(url: string): Promise<Record<string, string>> {
  const redis = new Redis(url);
  try {
    const lasting: Record<string, string> = {};
    for (const key of await redis.keys('*')) {
      const reader = (await redis.pttl(key)) === -1 && READERS[await redis.type(key)];
      if (reader) lasting[key] = JSON.stringify(await redis.call(...reader(key)));
    }
    return lasting;
  } finally {
    redis.disconnect();
  }
}

/** Looks past the API, at all the places where something could be left behind. */
export async function takeInventory(
  cluster: Cluster,
  api: Api,
  guests: Guest[],
): Promise<Inventory> {
  const { bucket } = cluster;
  const objects: Record<string, string> = {};
  for (const key of await bucket.keys()) {
    objects[key] = key.startsWith('blobs/') ? '' : (await bucket.read(key)).toString();
  }
  const { templates } = await api.call('template.list', {});
  return {
    nodes: cluster.nodes.map((node) => ofNode(node, guests)),
    records: (await api.call('sandbox.list', {})).sandboxes.map(({ id }) => id),
    templates: templates.filter(({ kind }) => kind === 'snapshot').map(({ name }) => name),
    redis: await lastingKeys(cluster.settingsOf('scheduler').OFFSHOOT_REDIS_URL ?? ''),
    objects,
    openUploads: await bucket.openUploads(),
  };
}
