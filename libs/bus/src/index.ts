export { Budget } from './budget';
export { Bus, type BroadcastOptions, type BusOptions, type OwnerHandlers } from './bus';
export { consumeEvents, openEventStream, publishEvent, type EventConsumer } from './events';
export { logFailure, Responder } from './responder';
