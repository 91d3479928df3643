import { execFile } from 'node:child_process';
import { rmSync } from 'node:fs';
import { promisify } from 'node:util';
import { findProgram } from '@offshoot/testing';
import { startEngine } from '../deploy/engine';
import type { PlainSnapshot } from './floor/floor';
import type { Bench } from './measure';

const IMPORT = `set -e; mkdir "$1.tree"; trap 'rm -rf "$1.tree"' EXIT
PATH=$PATH:/usr/sbin:/sbin debugfs -R "rdump / $1.tree" "$1" 2>/dev/null
tar -C "$1.tree" -c . | docker import --change 'USER user' --change 'WORKDIR /home/user' -`;

export const dockerObstacle = () =>
  findProgram('dockerd') && process.getuid?.() === 0
    ? null
    : "its baseline needs root and dockerd (Debian's docker.io)";

/** An engine of the row's own. */
export async function startDocker(onEnd: Bench['onEnd']) {
  const engine = await startEngine();
  onEnd(() => engine.stop());
  const call = async (program: string, words: string[]) =>
    (await promisify(execFile)(program, words, { env: engine.env })).stdout.trim();
  return {
    run: (...words: string[]) => call('docker', words),
    /** An image with the files of a snapshot's disk. */
    imageOf({ disk, memory }: PlainSnapshot) {
      rmSync(memory);
      return call('sh', ['-c', IMPORT, 'import', disk]);
    },
  };
}
