export {
  hasCode,
  OffshootError,
  type ApiKey,
  type Artifact,
  type AuditEntry,
  type CommandExit,
  type ErrorCode,
  type ExecResult,
  type FileChange,
  type FileEntry,
  type Grade,
  type Group,
  type GroupSummary,
  type HistoryPolicy,
  type ImageReport,
  type Job,
  type JobTask,
  type LifecycleEvent,
  type MemberResult,
  type NodeStatus,
  type OperationName,
  type Project,
  type Quota,
  type RateCard,
  type RequestOf,
  type ResultOf,
  type Sample,
  type Sandbox,
  type SandboxState,
  type Scope,
  type SecretInfo,
  type Span,
  type Step,
  type StepCommand,
  type Template,
  type Trace,
  type UsageAmounts,
  type Volume,
} from '@offshoot/contracts';
export { connect } from './connect';
export type {
  CodeContext,
  CodeError,
  CodeEvent,
  CodeResult,
  Execution,
} from './interpreter/protocol';
export type { CodeOptions, Contexts } from './interpreter/interpreter';
export { CommandFailure, type CommandHandle, type CommandResult } from './objects/command';
export type { Desktop, MouseButton, Point } from './objects/desktop';
export type { FileEvent, WatchHandle } from './objects/files';
export type { GroupExecOptions, GroupHandle } from './objects/group';
export type { HistoryHandle } from './objects/history';
export type { Paged } from './objects/methods';
export { Offshoot } from './objects/offshoot';
export type {
  ExecOptions,
  GradeOptions,
  Program,
  SandboxHandle,
  SpawnOptions,
} from './objects/sandbox';
export { OutputHead } from './output-head';
export type {
  CallOptions,
  Client,
  CommandEvent,
  CommandRef,
  ConnectOptions,
  Feed,
  FileRef,
  JobEvent,
  JobPosition,
  StreamOptions,
  UploadOptions,
  UploadSource,
} from './types';
export { stepAfter } from './step-after';
export { uploadSourceOf } from './uploads';
