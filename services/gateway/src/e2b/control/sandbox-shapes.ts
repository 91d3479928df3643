import { MIB, type Sample, type Sandbox, type SandboxState } from '@offshoot/contracts';
import { ENVD_VERSION } from '../wire';
import { describeNetwork } from './network';

const NEVER = '9999-12-31T00:00:00.000Z';

/** E2B knows two states. To its SDKs, a sandbox in neither is gone. */
const STATES: Partial<Record<SandboxState, 'running' | 'paused'>> = {
  starting: 'running',
  running: 'running',
  pausing: 'running',
  paused: 'paused',
  resuming: 'running',
};

/** A parked sandbox answers every request, so to them it runs. */
export const stateOf = ({ state, parked }: Sandbox) => (parked ? 'running' : STATES[state]);

export const namesOf = ({ id, template, nodeId }: Sandbox) => ({
  sandboxID: id,
  templateID: template,
  alias: template,
  clientID: nodeId,
  envdVersion: ENVD_VERSION,
});

export const listedOf = (sandbox: Sandbox) => ({
  ...namesOf(sandbox),
  state: stateOf(sandbox),
  metadata: sandbox.labels,
  startedAt: sandbox.createdAt,
  endAt: sandbox.deadline ?? (stateOf(sandbox) === 'paused' ? sandbox.updatedAt : NEVER),
  cpuCount: sandbox.vcpus,
  memoryMB: sandbox.memoryMib,
  diskSizeMB: sandbox.diskMib,
  volumeMounts: sandbox.volumes.map(({ name, path }) => ({ name, path })),
  // A paused sandbox is kept until it is deleted.
  pausedRetentionSeconds: null,
  expiresAt: null,
});

export const infoOf = (sandbox: Sandbox) => ({
  ...listedOf(sandbox),
  ...describeNetwork(sandbox),
  lifecycle: {
    onTimeout: sandbox.onTimeout === 'pause' ? 'pause' : 'kill',
    autoResume: sandbox.autoResume,
  },
  ...(stateOf(sandbox) === 'paused' && { pauseMode: sandbox.diskOnly ? 'filesystem' : 'full' }),
});

/** Nothing for a sample that lacks the guest's own figures, since E2B's has no way to say so. */
export function metricOf({ vcpus, memoryMib, diskMib }: Sandbox, sample: Sample) {
  const {
    at,
    memoryUsedBytes: memUsed,
    memoryCachedBytes: memCache,
    diskUsedBytes: diskUsed,
  } = sample;
  if (memUsed === null || memCache === null || diskUsed === null) return [];
  return {
    timestamp: at,
    timestampUnix: Math.floor(Date.parse(at) / 1000),
    cpuCount: vcpus,
    cpuUsedPct: Math.min(100, sample.cpuPercent / vcpus),
    memUsed,
    memCache,
    memTotal: memoryMib * MIB,
    diskUsed,
    diskTotal: diskMib * MIB,
  };
}
