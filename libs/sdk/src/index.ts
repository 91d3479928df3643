export {
  hasCode,
  OffshootError,
  type CommandExit,
  type ErrorCode,
  type ExecResult,
  type FileEntry,
  type ImageReport,
  type Job,
  type JobTask,
  type NodeStatus,
  type OperationName,
  type RequestOf,
  type ResultOf,
  type Sandbox,
  type SandboxState,
  type Template,
} from '@offshoot/contracts';
export { connect } from './connect';
export type {
  CallOptions,
  Client,
  CommandEvent,
  CommandRef,
  ConnectOptions,
  FileRef,
  JobEvent,
  JobPosition,
  StreamOptions,
  UploadOptions,
  UploadSource,
} from './types';
export { uploadSourceOf } from './uploads';
