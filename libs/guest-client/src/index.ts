export { GuestClient, type CallOptions } from './client';
export { GuestError, isGuestError, type GuestErrorCode } from './errors';
export { readFileStream, writeFileStream } from './file-streams';
export { greet } from './greet';
export {
  AGENT_PROTOCOL,
  MAX_CHUNK_BYTES,
  type CommandExit,
  type Entry,
  type Identity,
  type Operation,
  type Params,
  type Reply,
  type Result,
  type WatchEvent,
} from './operations';
export { openTunnel } from './tunnel';
