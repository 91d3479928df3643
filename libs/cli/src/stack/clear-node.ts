import { closeSync, existsSync, openSync } from 'node:fs';
import { join } from 'node:path';
import { loadAssets, type Environment } from '@offshoot/assets';
import { clearNode } from '@offshoot/block-client';
import { lockOrClose } from '@offshoot/durable-fs';

/** Ends the guests and daemons that outlived a vm-host which could not be brought back to stop them. */
export async function clearAbandonedNode(nodeDir: string, env: Environment): Promise<void> {
  const runDir = join(nodeDir, 'run');
  if (!['blockd.sock', 'warden.sock'].some((name) => existsSync(join(runDir, name)))) return;
  const fd = openSync(nodeDir, 'r');
  if (!lockOrClose(fd, nodeDir)) return;
  await clearNode(loadAssets(env).blockd, runDir).finally(() => closeSync(fd));
}
