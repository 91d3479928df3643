// What baselines and counts read from a local stack's home, past its API.
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import type { CacheStats } from '@offshoot/blob-cache';
import { blobKey, sharedBoot, type SharedBoot } from '@offshoot/contracts';

export const blobFile = (home: string, digest: string): string =>
  join(home, 'store', blobKey(digest));

export function sharedBoots(home: string): SharedBoot[] {
  const dir = join(home, 'store/boots');
  return (existsSync(dir) ? readdirSync(dir) : [])
    .filter((name) => name.endsWith('.json'))
    .map((name) => sharedBoot.parse(JSON.parse(readFileSync(join(dir, name), 'utf8'))));
}

/** `url` is that of a vm-host, or of image-cache. */
export async function cacheStats(home: string, url: string): Promise<CacheStats> {
  const settings = readFileSync(join(home, 'stack.json'), 'utf8');
  const { clusterToken } = JSON.parse(settings) as { clusterToken: string };
  const headers = { authorization: `Bearer ${clusterToken}` };
  const response = await fetch(`${url}/v1/cache`, { headers });
  if (!response.ok) throw new Error(`${url}/v1/cache answered ${response.status}`);
  return (await response.json()) as CacheStats;
}
