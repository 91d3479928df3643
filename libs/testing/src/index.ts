export { bootGuest, Rig, type Guest, type SavedGuest } from './rig';
export { nodeResources, processTree, type NodeResources } from './resources';
export { startStack, type Stack, type StackOptions } from './stack';
export { startTraceCollector, type CollectedSpan, type TraceCollector } from './trace-collector';
export { TIMEOUT_SCALE, waitFor } from './wait';
export { fakeImage, fakeManifest, fakeSandbox } from './fakes';
export { startNats } from './nats';
export { scratchDir } from './scratch-dir';
