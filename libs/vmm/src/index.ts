export type {
  BootSpec,
  FrozenState,
  MachineShape,
  MemoryCaptureSpec,
  RestoreSpec,
  Vm,
  VmExit,
  VmmDriver,
  VmmIdentity,
} from './driver';
export type { Probe } from './kvm-probe';
export {
  createDriver,
  probeMachine,
  select,
  type Capabilities,
  type DriverOptions,
  type Preference,
  type Selection,
} from './selection';
