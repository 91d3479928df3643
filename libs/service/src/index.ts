export { delay, Slots, untilAborted } from './abortable';
export {
  bearerCheck,
  bearerOf,
  joinSockets,
  requestPeer,
  requireClusterToken,
  sendFailure,
  refuseUpgrade,
  upgradeToTunnel,
} from './http';
export { KeyedQueue } from './keyed-queue';
export { repeat, untilAvailable, type Repeating } from './repeat';
export { runService, UnusableError, type Running, type ServiceContext } from './run-service';
export { Sealing } from './sealing';
export { listOf, networkSettings, secret, wholeNumber } from './settings';
