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
export { allEnded } from './all-ended';
export { fingerprintOf } from './fingerprint';
export { InFlight } from './in-flight';
export { KeyedQueue } from './keyed-queue';
export { repeat, untilAvailable, type Repeating } from './repeat';
export { runService, UnusableError, type Running, type ServiceContext } from './run-service';
export { Sealing } from './sealing';
export { listOf, networkSettings, redisUrl, secret, wholeNumber } from './settings';
