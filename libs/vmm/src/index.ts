export * as bare from './bare';
export type {
  BootSpec,
  DriveLimits,
  FrozenState,
  MachineShape,
  MemoryCaptureSpec,
  Purpose,
  RestoreSpec,
  Vm,
  VmExit,
  VmmDriver,
  VmmIdentity,
  VmRecord,
} from './driver';
export { TAP } from './driver';
export { jailsIn, reclaimVms } from './jails';
export { virtualizationFlag, type Probe } from './kvm-probe';
export {
  createDriver,
  probeMachine,
  select,
  type Capabilities,
  type DriverOptions,
  type Preference,
  type Selection,
} from './selection';
export { uptimeMs, Warden, type WardenOptions } from './warden';
