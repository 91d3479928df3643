import { networkObstacle } from '@offshoot/network';
import { blockRandom, blockStream } from './block';
import { captureDisk } from './capture-disk';
import { resumeRemote, uploadBytes } from './cluster';
import { createNetwork } from './create-network';
import { dockerObstacle } from './docker';
import { e2bExec } from './e2b-exec';
import { exec } from './exec';
import { historyRestore, historyStep } from './history';
import { firstStart, importTime } from './images/first-use';
import { herdBytes, lazyBytes, lazyStart } from './images/lazy';
import { interpreterWarm } from './interpreter-warm';
import type { Bench, Row } from './measure';
import { cloneMemory, divergedMemory, resumedMemory } from './memory/clones';
import { versusContainers } from './memory/containers';
import { parkedMemory, wake } from './parking';
import { pause } from './pause';
import { createPooled, firstCommand } from './pooled';
import type { Target } from './report';
import { scheduleScale } from './schedule-scale';
import { burst, create, fork, group, resume } from './starts';

export interface Entry<Run> extends Target {
  run: Run;
  /** Why it cannot run on this machine. */
  obstacle?: () => Promise<string | null | undefined> | string | null;
}

const [START_MS, CAPTURE_MS] = [50, 100];

/** Each set has a stack of its own, with these settings. */
export const OF_BASE: {
  env: Record<string, string>;
  rows: Entry<(bench: Bench) => Promise<Row>>[];
}[] = [
  {
    env: { OFFSHOOT_WARM_POOL_SIZE: '0' },
    rows: [
      { name: 'create', atMost: 1.25, markMs: START_MS, run: create },
      { name: 'resume', atMost: 1.25, markMs: START_MS, run: resume },
      { name: 'fork-8', atMost: 1.25, markMs: CAPTURE_MS, run: fork },
      { name: 'group-32', atMost: 1.5, run: group },
      { name: 'burst-50', atMost: 1.25, run: burst },
      { name: 'pause', atMost: 0.1, markMs: CAPTURE_MS, run: pause },
    ],
  },
  {
    env: {},
    rows: [
      { name: 'create-pooled', atMost: 0.25, markMs: START_MS, run: createPooled },
      { name: 'first-command', atMost: 0.5, run: firstCommand, obstacle: dockerObstacle },
      { name: 'exec', atMost: 1.3, run: exec },
      { name: 'e2b-exec', atMost: 1.15, run: e2bExec },
      { name: 'capture-disk', atMost: 1.3, run: captureDisk },
      { name: 'history-step', atMost: 1.3, run: historyStep },
      { name: 'history-restore', atMost: 1.3, run: historyRestore },
      { name: 'wake', atMost: 1.1, run: wake },
      { name: 'block-random', atMost: 0.67, run: blockRandom },
      { name: 'block-stream', atMost: 0.67, run: blockStream },
    ],
  },
  {
    // A pool that followed demand would be measured too, and it is there for the next guests.
    env: { OFFSHOOT_POOL_SIZE: '8' },
    rows: [
      { name: 'clone-memory', atMost: 0.08, run: cloneMemory },
      { name: 'diverged-memory', atMost: 0.1, run: divergedMemory },
      { name: 'resumed-memory', atMost: 0.15, run: resumedMemory },
      { name: 'parked-memory', atMost: 0.02, run: parkedMemory },
      { name: 'versus-containers', atMost: 0.6, run: versusContainers, obstacle: dockerObstacle },
    ],
  },
];

/** In this order, each row leaves what the next one needs. */
export const OF_IMAGE = [
  { name: 'import', atMost: 2, run: importTime },
  { name: 'first-start', atMost: 1.5, run: firstStart },
  { name: 'lazy-bytes', atMost: 0.2, run: lazyBytes },
  { name: 'lazy-start', atMost: 0.15, run: lazyStart },
  { name: 'herd-bytes', atMost: 1.2, run: herdBytes },
];

export const OF_CLUSTER = [
  { name: 'resume-remote', atMost: 3, run: resumeRemote },
  { name: 'upload-bytes', atMost: 1.2, run: uploadBytes },
];

export const ON_THEIR_OWN = [
  { name: 'create-network', atMost: 1.1, run: createNetwork, obstacle: networkObstacle },
  { name: 'interpreter-warm', atMost: 0.25, run: interpreterWarm },
  { name: 'schedule-scale', atMost: 1.5, run: scheduleScale },
];

export const NAMES = [
  ...OF_BASE.flatMap(({ rows }) => rows),
  ...OF_IMAGE,
  ...OF_CLUSTER,
  ...ON_THEIR_OWN,
].map(({ name }) => name);
