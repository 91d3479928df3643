import { readImageDir, type Assets } from '@offshoot/assets';
import type { BlobRef, Image } from '@offshoot/contracts';
import type { Recipe } from '@offshoot/recipes';

const DEFAULT_READY_TIMEOUT_MS = 120_000;

const SHELL_WARM_UP = ['bash', '-lc', 'ls / | cat; sh -c "sleep 0"'];
/** The kernel reports free pages two seconds after boot. Left undone, every clone would do it. */
const SETTLE = ['sleep', '2.5'];
/** What nearly every sandbox of `base` runs first. */
const BASE_WARM_UP = [
  SHELL_WARM_UP,
  ['python3', '-c', 'import json, os, random, re, subprocess'],
  SETTLE,
];

const argvOf = (script: string) => ['/bin/sh', '-c', script];

export const refOf = ({ digest, sizeBytes }: BlobRef): BlobRef => ({ digest, sizeBytes });

export function imageOfBase({ dir, blobs }: Assets['baseImage']): Image {
  const { sizeBytes, config } = readImageDir(dir);
  return {
    layers: blobs.map(refOf),
    diskBytes: sizeBytes,
    defaults: config,
    warmUp: BASE_WARM_UP,
    start: null,
    ready: null,
    config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
  };
}

export function imageOfRecipe(base: Image, recipe: Recipe, layers: BlobRef[]): Image {
  const { env, ports, warmUp, start, ready, readyTimeoutMs = DEFAULT_READY_TIMEOUT_MS } = recipe;
  return {
    ...base,
    layers,
    defaults: { ...base.defaults, env: { ...base.defaults.env, ...env } },
    warmUp: [SHELL_WARM_UP, ...warmUp.map(argvOf), ...(ready === undefined ? [SETTLE] : [])],
    start: start === undefined ? null : argvOf(start),
    ready: ready === undefined ? null : { argv: argvOf(ready), timeoutMs: readyTimeoutMs },
    config: { ...base.config, ports: ports.map((port) => `${port}/tcp`) },
  };
}
