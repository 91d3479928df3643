import {
  builderCalls,
  forwarded,
  gatewayCalls,
  imageCacheCalls,
  meteringCalls,
  schedulerCalls,
  snapshotStoreCalls,
  traceCalls,
  vmHostCalls,
  type Call,
  type Owner,
} from '@offshoot/contracts';

export interface Rights {
  /** What it asks of other services. A service's replicas may ask each other anything; nodes not. */
  calls: Call[];
  /** What it asks of every process. */
  broadcasts?: Call[];
  /** One that `watches` hears events as they happen, and has no use of the stream. */
  events?: 'publishes' | 'consumes' | 'watches';
  /** Its key-value buckets in JetStream. */
  buckets?: string[];
}

/** Who may do what on NATS. A service serves the calls that bear its name. */
export const RIGHTS: Record<Owner, Rights> = {
  gateway: {
    calls: [
      ...Object.values(forwarded),
      imageCacheCalls.locate,
      meteringCalls.spent,
      schedulerCalls.addStep,
      schedulerCalls.engage,
      schedulerCalls.inUse,
      schedulerCalls.locate,
      schedulerCalls.nodes,
      schedulerCalls.pauseProject,
      schedulerCalls.peek,
      schedulerCalls.woken,
      snapshotStoreCalls.addArtifact,
      snapshotStoreCalls.artifact,
      snapshotStoreCalls.storage,
      vmHostCalls.beginGrade,
      vmHostCalls.exportPath,
      vmHostCalls.readReward,
      vmHostCalls.sealGrade,
    ],
    broadcasts: [traceCalls.spans],
    events: 'watches',
  },
  scheduler: {
    calls: [
      forwarded['template.delete'],
      meteringCalls.spent,
      snapshotStoreCalls.addVolume,
      snapshotStoreCalls.durability,
      snapshotStoreCalls.fetch,
      snapshotStoreCalls.find,
      snapshotStoreCalls.removeVolume,
      snapshotStoreCalls.resolve,
      snapshotStoreCalls.saveVolume,
      snapshotStoreCalls.storedSandboxes,
      snapshotStoreCalls.storedSteps,
      snapshotStoreCalls.volume,
      snapshotStoreCalls.volumes,
      vmHostCalls.awaitUpload,
      vmHostCalls.checkpoint,
      vmHostCalls.confine,
      vmHostCalls.destroy,
      vmHostCalls.drop,
      vmHostCalls.exportVolume,
      vmHostCalls.forkPoint,
      vmHostCalls.leases,
      vmHostCalls.locate,
      vmHostCalls.pause,
      vmHostCalls.snapshot,
      vmHostCalls.start,
      vmHostCalls.status,
    ],
    events: 'publishes',
  },
  'snapshot-store': {
    calls: [
      imageCacheCalls.assemble,
      imageCacheCalls.blank,
      imageCacheCalls.builtIn,
      imageCacheCalls.import,
      schedulerCalls.nodes,
      schedulerCalls.review,
      vmHostCalls.drop,
      vmHostCalls.holdings,
    ],
    events: 'consumes',
  },
  'image-cache': {
    calls: [
      ...Object.values(builderCalls),
      schedulerCalls.pickNode,
      snapshotStoreCalls.checkNames,
      snapshotStoreCalls.find,
      snapshotStoreCalls.findImage,
      snapshotStoreCalls.register,
      snapshotStoreCalls.retain,
      vmHostCalls.prepare,
    ],
  },
  metering: {
    calls: [schedulerCalls.pulse, snapshotStoreCalls.storage],
    events: 'consumes',
    buckets: ['offshoot_ledger'],
  },
  'vm-host': {
    calls: [
      ...Object.values(gatewayCalls),
      imageCacheCalls.locate,
      schedulerCalls.changed,
      schedulerCalls.confirm,
      schedulerCalls.heartbeat,
      schedulerCalls.locate,
      schedulerCalls.park,
      schedulerCalls.samples,
      snapshotStoreCalls.claimBoot,
      snapshotStoreCalls.commit,
      snapshotStoreCalls.complete,
      snapshotStoreCalls.fetch,
      snapshotStoreCalls.findBoot,
      snapshotStoreCalls.missing,
      snapshotStoreCalls.retain,
      snapshotStoreCalls.saveVolume,
      snapshotStoreCalls.settleBoot,
      snapshotStoreCalls.upload,
      snapshotStoreCalls.volume,
      vmHostCalls.export,
      vmHostCalls.locate,
    ],
  },
};
