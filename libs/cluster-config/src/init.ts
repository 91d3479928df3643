import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { dirname, join, relative, resolve } from 'node:path';
import { isTemporary, makeDirDurably, writeDurably } from '@offshoot/durable-fs';
import * as z from 'zod';
import { Authority } from './authority';
import { kustomization, partiesOf } from './parties';
import {
  amend,
  clusterRecord,
  removedUsers,
  type ClusterOptions,
  type ClusterRecord,
} from './record';

export interface ClusterSummary {
  dir: string;
  /** The folders, one for each service, node, server and client. */
  parties: string[];
  /** The files that this run made or changed, under `dir`. */
  changed: string[];
}

function readRecord(path: string): ClusterRecord | undefined {
  if (!existsSync(path)) {
    const dir = dirname(path);
    if (!existsSync(dir) || readdirSync(dir).every(isTemporary)) return undefined;
    throw new Error(`${dir} holds other files, and no cluster.json: give an empty folder`);
  }
  const text = readFileSync(path, 'utf8').replace(/^\uFEFF/, '');
  try {
    return clusterRecord.parse(JSON.parse(text));
  } catch (cause) {
    const issue = cause instanceof z.ZodError ? cause.issues[0] : undefined;
    const why = [issue?.path.join('.'), issue?.message ?? 'it is not JSON'].filter(Boolean);
    const message = `${path} is not valid, or comes from a newer Offshoot: ${why.join(': ')}`;
    throw new Error(message, { cause });
  }
}

/**
 * Writes the secrets, certificates and configuration of a cluster, for their owner's eyes only.
 * Run again, even after a crash, it keeps every secret and every certificate that still fits.
 */
export async function initCluster(
  folder: string,
  options: ClusterOptions,
): Promise<ClusterSummary> {
  const dir = resolve(folder);
  const recordPath = join(dir, 'cluster.json');
  const earlier = readRecord(recordPath);
  const record = amend(options, earlier);
  const removed = removedUsers(options);
  // A slip of the keyboard must not look like a revocation.
  const unknown = removed.find(
    (user) => !earlier?.secrets[`nats:${user}`] && !existsSync(join(dir, user)),
  );
  if (unknown) throw new Error(`cannot remove ${unknown}: the cluster has none`);
  const changed: string[] = [];
  async function write(path: string, content: string): Promise<void> {
    if (existsSync(path) && readFileSync(path, 'utf8') === content) return;
    await makeDirDurably(dirname(path));
    await writeDurably(path, content);
    changed.push(relative(dir, path));
  }

  await write(recordPath, `${JSON.stringify(record, null, 2)}\n`);
  for (const user of removed) await rm(join(dir, user), { recursive: true, force: true });
  const authority = record.tls ? await Authority.open(dir, write) : undefined;
  const parties = partiesOf(record);
  for (const { name, files, hosts } of parties) {
    if (authority) await write(join(dir, name, 'ca.crt'), authority.pem);
    if (hosts) await authority?.provide(join(dir, name), name, hosts);
    for (const [file, text] of Object.entries(files)) await write(join(dir, name, file), text);
  }
  if (record.kubernetes !== null) {
    await write(join(dir, 'kustomization.yaml'), kustomization(record.kubernetes, parties));
  }
  return { dir, parties: parties.map(({ name }) => name), changed };
}
