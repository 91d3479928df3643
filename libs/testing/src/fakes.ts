import {
  UNCONFINED,
  USUAL_INGRESS,
  type Image,
  type Sandbox,
  type SnapshotManifest,
} from '@offshoot/contracts';

const at = '2026-01-01T00:00:00.000Z';

/** A made-up record, for unit tests. */
export const fakeSandbox = (fields: Partial<Sandbox> = {}): Sandbox => ({
  id: 'sandbox',
  state: 'running',
  nodeId: 'node-1',
  project: 'default',
  template: 'base',

  vcpus: 1,
  memoryMib: 512,
  diskMib: 8192,
  labels: {},
  parentId: null,
  parentStep: null,
  group: null,
  throwaway: false,
  history: null,
  step: null,
  epoch: 1,
  sequence: 1,
  snapshotId: null,
  durability: null,
  cause: null,
  timeoutMs: null,
  onTimeout: 'pause',

  stored: null,
  recovery: null,
  onLost: 'keep',
  checkpointEveryMs: null,
  publicPorts: [],
  volumes: [],
  diskOnly: false,
  parked: false,
  startTraceId: null,
  ingress: USUAL_INGRESS,
  autoResume: false,
  diskOnlyOnTimeout: false,
  ...UNCONFINED,
  deadline: null,
  createdAt: at,
  updatedAt: at,
  ...fields,
});

/** A made-up manifest, for unit tests. */
export const fakeManifest = (fields: Partial<SnapshotManifest> = {}): SnapshotManifest => ({
  version: 1,
  id: 'snapshot',
  parentId: null,
  nodeId: 'node-1',
  createdAt: at,
  origin: { kind: 'pause', project: 'default', sandboxId: 'sandbox', epoch: 1 },
  shape: { vcpus: 1, memoryMib: 512 },
  diskBytes: 4096,
  disk: [],
  memory: [],
  deviceStateSha256: '',
  defaults: { env: {} },
  kernel: '6.12',
  agentProtocol: 1,
  vmm: { name: 'qemu', version: '7.2.22', accelerator: 'tcg', cpuFeatures: 'max' },
  ...fields,
});

/** A made-up image, for unit tests. */
export const fakeImage = (fields: Partial<Image> = {}): Image => ({
  layers: [{ digest: `sha256:${'0'.repeat(64)}`, sizeBytes: 4096 }],
  diskBytes: 8 * 2 ** 30,
  defaults: { env: {} },
  warmUp: [],
  start: null,
  ready: null,
  config: { entrypoint: null, cmd: null, shell: null, labels: {}, ports: [], onBuild: [] },
  ...fields,
});
