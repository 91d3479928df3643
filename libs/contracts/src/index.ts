export {
  ERROR_CODES,
  errorBody,
  hasCode,
  ignoring,
  noSuch,
  OffshootError,
  silenceOf,
  type ErrorBody,
  type ErrorCode,
} from './errors';
export {
  blobKey,
  blobRef,
  checkedDigest,
  describeBytes,
  externalKey,
  type BlobRange,
  type BlobRef,
  type Pack,
} from './blob';
export {
  digest,
  environment,
  labels,
  MAX_CHUNK_BYTES,
  MAX_OUTPUT_BYTES,
  MAX_WAIT_MS,
  nothing,
  sizes,
  taggedName,
  token,
  withoutTag,
  type Shape,
  type Sizes,
} from './fields';
export { bootable, bootableOf, MIB, mibOf, type Bootable } from './bootable';
export { headerRules, SECRET_REFERENCE, type HeaderRules } from './header-rules';
export { INTERPRETER_PORT, USUAL_INGRESS, type Ingress } from './ingress';
export {
  confines,
  isBrokered,
  NO_RATE_LIMITS,
  UNCONFINED,
  type Confines,
  type RateLimits,
} from './confines';
export { DEFAULT_DISK_MIB, image, type Image, pinnedReference } from './image';
export { excessOfJson } from './json-limits';
export { formatUsd, parseUsd, usd, type Picodollars } from './money';
export {
  cidr,
  isDomain,
  matchesHost,
  OPEN_NETWORK,
  parseCidr,
  plainHost,
  type NetworkPolicy,
  type Range,
} from './network';
export { storedVolume, type StoredVolume } from './stored-volume';
export { portableSnapshot, type PortableSnapshot } from './portable-snapshot';
export { sharedBoot, type SharedBoot } from './shared-boot';
export { commandIdOf, derivedId, randomId } from './ids';
export { MAX_PAGE_BYTES, openReply, type Reply } from './reply';
export {
  decodeRequest,
  MAX_REQUEST_BYTES,
  parseQuery,
  parseRequest,
  requestTooLarge,
} from './request';
export {
  incompatibility,
  layerOf,
  layersOf,
  snapshotManifest,
  snapshotSummary,
  vmmIdentity,
  warmKeyOf,
  type CommandDefaults,
  type LayerRef,
  type MountedVolume,
  type SnapshotManifest,
  type SnapshotOrigin,
  type SnapshotSummary,
  type VmmIdentity,
} from './snapshot-manifest';

export {
  apiKey,
  AUDIT_KINDS,
  auditEntry,
  DEFAULT_PROJECT,
  project,
  quota,
  SCOPES,
  type ApiKey,
  type AuditEntry,
  type AuditKind,
  type GuestsInUse,
  type Project,
  type Quota,
  type Scope,
} from './public/access';
export {
  api,
  isOperation,
  routeOf,
  SUBJECT_PREFIX,
  subjectOf,
  type OperationName,
  type OwnedBy,
  type ParsedRequestOf,
  type RequestOf,
  type ResultOf,
} from './public/api';
export { artifact, MAX_ARTIFACT_BYTES, type Artifact } from './public/artifact';
export { SIGNALS, type CommandExit, type ExecResult } from './public/command';
export {
  EVENT_STREAM,
  EVENT_SUBJECT_PREFIX,
  eventSubject,
  lifecycleEvent,
  run,
  type LifecycleEvent,
  type Run,
} from './public/events';
export { fileEntry, type FileEntry } from './public/file';
export {
  buildContexts,
  MAX_BUILD_STEPS,
  MAX_DOCKERFILE_BYTES,
  type BuildStep,
} from './public/build';
export {
  DEFAULT_PREPARE_CONCURRENCY,
  MAX_PREPARE_CONCURRENCY,
  MAX_PREPARE_ENTRY_LENGTH,
  MAX_PREPARE_IMAGES,
  registryAuth,
  type RegistryAuth,
  type RegistryAuths,
} from './public/job';
export {
  imageReport,
  job,
  jobLogEntry,
  jobTask,
  type ImageReport,
  type Job,
  type JobLogEntry,
  type JobTask,
} from './public/job-record';
export {
  MAX_DIGESTS_ASKED,
  MAX_UPLOAD_BYTES,
  nameOfUpload,
  upload,
  type Upload,
} from './public/upload';
export { nodeStatus, type NodeStatus } from './public/operate';
export type { Owner } from './public/operation';
export { MAX_PUBLIC_PORTS, PROXY_NAMES } from './public/port';
export {
  DEFAULT_QUEUE_MS,
  DEFAULT_SHAPE,
  DEFAULT_TIMEOUT_MS,
  hasGuest,
  MAX_FORK_COUNT,
  MIN_CHECKPOINT_INTERVAL_MS,
  MAX_QUEUE_MS,
  sandbox,
  type Sandbox,
  type SandboxState,
} from './public/sandbox';
export { MAX_CHANGES, MAX_PATCH_BYTES, type FileChange } from './public/diff';
export {
  DEFAULT_GRADE_TIMEOUT_MS,
  GRADER_PATH,
  MAX_COLLECTED_BYTES,
  REWARD_VARIABLE,
  type Grade,
} from './public/grade';
export {
  DEFAULT_GROUP_QUEUE_MS,
  groupSummary,
  MAX_GROUP_SIZE,
  MAX_SEED,
  type Group,
  type GroupSummary,
  type MemberResult,
} from './public/group';
export type { Membership } from './public/membership';
export {
  MAX_KEPT_STEPS,
  MAX_STEPS,
  MAX_STEP_OUTPUT_BYTES,
  USUAL_HISTORY,
  type HistoryPolicy,
  type Step,
  type StepCommand,
} from './public/step';
export { storedStep, type StoredStep } from './stored-step';
export { sample, type Sample } from './public/sample';
export { SECRET_MARK, secretInfo, type SecretInfo } from './public/secret';
export { DEFAULT_VOLUME_MIB, type Mount, type Volume } from './public/volume';
export { stateError } from './public/state-error';
export { storeStatus, type CollectionRound, type StoreStatus } from './public/store';
export { artifactRoute, streamRoutes, TUNNEL_PROTOCOL } from './public/streams';
export { template, type Template } from './public/template';
export { fitSpans, span, type Span, type Trace } from './public/trace';
export {
  LABEL_GROUP,
  rateCard,
  USAGE_GROUPS,
  type RateCard,
  type UsageAmounts,
  type UsageSelection,
} from './public/usage';

export {
  forwarded,
  INTERNAL_PREFIX,
  internalSubject,
  isAbsence,
  operationsOf,
  type Absence,
  type Call,
  type Caller,
} from './internal/call';
export {
  BUILD_LEASE_MS,
  BUILD_RENEWAL_MS,
  builderCalls,
  buildFilesRoute,
  type BuildExit,
} from './internal/builder';
export { gatewayCalls } from './internal/gateway';
export { imageCacheCalls, uploadReadRoute, type BuiltInImage } from './internal/image-cache';
export { meteringCalls } from './internal/metering';
export {
  heartbeat,
  HEARTBEAT_INTERVAL_MS,
  schedulerCalls,
  STARTING_GUEST_MIB,
  type Heartbeat,
} from './internal/scheduler';
export { snapshotStoreCalls } from './internal/snapshot-store';
export { broadcastSubject, callInbox, isInbox, streamInbox } from './internal/subjects';
export { traceCalls, type KeptSpan } from './internal/trace';
export {
  PROJECT_HEADER,
  vmHostCalls,
  type CaptureSource,
  type Lease,
  type MachineStatus,
  type SnapshotAt,
} from './internal/vm-host';
